/* The waits of src/ep/barrier.hpp, as the latency path uses them, for the model checker spin.
 *
 * In each call a rank makes one of two operations, or refuses. Its writes to peers land in any order
 * and at any time, until a release waits for them. The claims:
 *
 *   - A rank reads only what its peers wrote for this call, and nothing overwrites that meanwhile.
 *   - A call runs on all ranks if they agree, and otherwise on none.
 *   - No rank waits for ever.
 *
 * RANKS and CALLS are the sizes. Each FAULT takes something out, and must then break a claim.
 */
#define NO_RELEASE 1
#define NO_SECOND_WAIT 2
#define NO_EPOCHS 3

#define AT(owner, writer) ((owner) * RANKS + (writer))
#define REFUSED 3

typedef Arrival { byte barrier; byte epoch; byte call }

Arrival arrived[RANKS * RANKS];
/* The inbox's rows, and then those that are returned. Each holds the number of its call. */
byte memory[2 * RANKS * RANKS];
byte in_flight[2 * RANKS * RANKS];
byte chosen[CALLS * RANKS];

inline write(box) {
  d_step {
    for (peer : 0 .. RANKS - 1) { in_flight[box * RANKS * RANKS + AT(peer, me)] = call };
    peer = 0
  }
}

inline release() {
#if FAULT != NO_RELEASE
  for (peer : 0 .. RANKS - 1) {
    in_flight[AT(peer, me)] + in_flight[RANKS * RANKS + AT(peer, me)] == 0
  }
#else
  skip
#endif
}

inline arrive(word) {
  release();
  for (peer : 0 .. RANKS - 1) {
    d_step {
      arrived[AT(peer, me)].barrier = barriers + 1;
      arrived[AT(peer, me)].epoch = epochs;
      arrived[AT(peer, me)].call = word
    }
  }
}

/* Arrival::presence_at() */
#define SEEN(rank) arrived[AT(me, rank)]
#define LEVEL(rank) (SEEN(rank).barrier == barriers + 1)
#define IN_EPOCH(rank) (LEVEL(rank) && SEEN(rank).epoch == epochs)
#define PRESENT(rank) \
  (SEEN(rank).barrier > barriers + 1 || (IN_EPOCH(rank) && SEEN(rank).call == operation))
#define OUT_OF_STEP(rank) \
  ((LEVEL(rank) && SEEN(rank).epoch > epochs) || \
   (IN_EPOCH(rank) && SEEN(rank).call != 0 && SEEN(rank).call != operation))
#define MISSING(rank) (rank < RANKS && (present & (1 << rank)) == 0)
#define LOOK_AT(rank) \
  :: d_step { MISSING(rank) && PRESENT(rank) -> present = present | (1 << rank) } \
  :: MISSING(rank) && OUT_OF_STEP(rank) -> goto dropped

inline arrive_and_wait() {
  arrive(operation);
  do
  LOOK_AT(0)
  LOOK_AT(1)
  LOOK_AT(2)
  :: present == (1 << RANKS) - 1 -> break
  od;
  atomic { present = 0; barriers++ }
}

/* Writes only ever bring later calls, so this holds for the whole time since the wait. */
inline read(box) {
  d_step {
    for (peer : 0 .. RANKS - 1) {
      assert(memory[box * RANKS * RANKS + AT(me, peer)] == call);
      assert(chosen[(call - 1) * RANKS + peer] == operation)
    };
    peer = 0
  }
}

active [RANKS] proctype rank() {
  byte me = _pid, call, operation, barriers, epochs, peer, present;
  for (call : 1 .. CALLS) {
    atomic {
      if
      :: operation = 1
      :: me < 2 -> operation = 2
      :: me == 0 -> operation = REFUSED
      fi;
      chosen[(call - 1) * RANKS + me] = operation
    };
    if
    :: operation == REFUSED -> goto dropped
    :: else
    fi;
    write(0);
    arrive_and_wait();
    read(0);
    write(1);
#if FAULT != NO_SECOND_WAIT
    arrive_and_wait();
    read(1);
#endif
    goto next;

  dropped:
    atomic {
      present = 0;
      for (peer : 0 .. RANKS - 1) {
        present = present || chosen[(call - 1) * RANKS + peer] == REFUSED ||
                  (chosen[(call - 1) * RANKS + peer] != 0 &&
                   chosen[(call - 1) * RANKS + peer] != operation)
      };
      assert(present);
      present = 0;
      peer = 0
    };
#if FAULT != NO_EPOCHS
    epochs++;
#endif
    arrive(0);
  next:
    skip
  }
}

#define LAND(index) \
  :: d_step { index < 2 * RANKS * RANKS && in_flight[index] != 0 -> \
              memory[index] = in_flight[index]; in_flight[index] = 0 }
#define LAND_SIX(first) \
  LAND(first) LAND((first + 1)) LAND((first + 2)) LAND((first + 3)) LAND((first + 4)) LAND((first + 5))

active proctype links() {
end:
  do
  LAND_SIX(0)
  LAND_SIX(6)
  LAND_SIX(12)
  od
}
