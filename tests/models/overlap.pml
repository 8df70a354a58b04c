/* The counters of src/ep/cuda/delivery.cu and combine.cu, for the model checker spin.
 *
 * Two ranks each have a product, a watcher and two senders, of which the second may never get an SM.
 * Writes land in any order and at any time, until a release waits for them. A rank gathers after
 * its first slab, or takes all columns at once. The claims:
 *
 *   - A tile reads only this call's rows, and a gather only this call's results.
 *   - No rank waits for ever.
 *
 * There are CALLS calls, and UNITS of work in each stage. Each FAULT takes something out, and must
 * then break a claim.
 */
#define NO_SENDER_RELEASE 1
#define NO_CLAIMS 2
#define NO_NOTICE_RELEASE 3
#define NO_NOTICE_NUMBER 4

#define STAGES 2
#define PEER (1 - me)

/* Each holds the number of the call that wrote it. A rank's rows come from its peer. */
#define ROW(rank, unit) ((rank) * STAGES * UNITS + (unit))
#define RESULT(rank, slab) (2 * STAGES * UNITS + (rank) * 2 + (slab))
#define CELLS (2 * STAGES * UNITS + 4)
byte memory[CELLS];
byte in_flight[CELLS];

typedef Rank {
  byte call;
  byte barriers; /* That it has arrived at. */
  byte claimed;
  byte sent[STAGES];
  byte arrived; /* Stages. */
  byte notice;  /* The barriers before its latest first slab. */
  byte running; /* Of the delivery's processes. */
};
Rank ranks[2];
#define OWN ranks[me]

inline barrier() {
  OWN.barriers++;
  ranks[PEER].barriers >= OWN.barriers
}

proctype sender(byte me, index) {
  byte unit = index;
  do
#if FAULT == NO_CLAIMS
  :: unit < STAGES * UNITS ->
#else
  :: atomic { OWN.claimed < STAGES * UNITS -> unit = OWN.claimed; OWN.claimed++ };
#endif
     in_flight[ROW(PEER, unit)] = OWN.call;
     atomic {
#if FAULT != NO_SENDER_RELEASE
       in_flight[ROW(PEER, unit)] == 0;
#endif
       OWN.sent[unit / UNITS]++;
       unit = (FAULT == NO_CLAIMS -> unit + 2 : 0)
     }
  :: else -> break
  od;
  OWN.running--
}

proctype watcher(byte me) {
  do
  :: OWN.arrived < STAGES ->
     OWN.sent[OWN.arrived] == UNITS;
     barrier();
     OWN.arrived++
  :: else -> break
  od;
  OWN.running--
}

#define GATHER(slab) assert(memory[RESULT(PEER, slab)] == OWN.call)

proctype product(byte me) {
  byte stage;
  do
  :: OWN.call < CALLS ->
     d_step { OWN.call++; OWN.claimed = 0; OWN.sent[0] = 0; OWN.sent[1] = 0; OWN.arrived = 0 };
     barrier(); /* The plan's. */
     atomic {
       OWN.running = 2;
       run watcher(me);
       run sender(me, 0);
       if
       :: OWN.running++; run sender(me, 1)
       :: skip
       fi
     };
     for (stage : 0 .. STAGES - 1) {
       d_step {
         OWN.arrived > stage;
         assert(memory[ROW(me, UNITS * stage)] == OWN.call);
         assert(memory[ROW(me, UNITS * (stage + 1) - 1)] == OWN.call)
       }
     };
     atomic { OWN.running == 0 -> stage = 0; in_flight[RESULT(me, 0)] = OWN.call };
     if
     :: atomic {
#if FAULT != NO_NOTICE_RELEASE
          in_flight[RESULT(me, 0)] == 0;
#endif
          OWN.notice = OWN.barriers
        };
        if
#if FAULT == NO_NOTICE_NUMBER
        :: ranks[PEER].notice != 0 -> GATHER(0)
#else
        :: ranks[PEER].notice == OWN.barriers -> GATHER(0)
#endif
        :: skip /* Its patience has ended. */
        fi
     :: skip
     fi;
     in_flight[RESULT(me, 1)] = OWN.call;
     in_flight[RESULT(me, 0)] + in_flight[RESULT(me, 1)] == 0;
     barrier();
     d_step { GATHER(0); GATHER(1) }
  :: else -> break
  od
}

#define LAND(index) \
  :: d_step { index < CELLS && in_flight[index] != 0 -> \
              memory[index] = in_flight[index]; in_flight[index] = 0 }
#define LAND_FOUR(first) LAND(first) LAND((first + 1)) LAND((first + 2)) LAND((first + 3))

init {
  atomic { run product(0); run product(1) };
end:
  do
  LAND_FOUR(0)
  LAND_FOUR(4)
  LAND_FOUR(8)
  od
}
