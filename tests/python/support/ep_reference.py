"""The planner and the exchange in plain Python, for all ranks at once.

A pick is (source rank, token, k). Arguments and results are lists with one item a rank.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import torch

SKIPPED = -(2**31)


class Setup(NamedTuple):
    """A buffer's settings, less the number of ranks."""

    S: int = 16
    H: int = 64
    K: int = 2
    m: int = 2
    B: int | None = None
    P: int = 8
    sms: int | None = None
    balance: str = "exact"
    dtype: torch.dtype = torch.bfloat16
    copy_cost: int | None = None
    max_replicas: int | None = None

    @property
    def slots(self):
        return self.B or self.max_replicas or self.m

    def capacity(self, ranks):
        if self.balance == "off":
            return ranks * self.S * self.K + self.m * (self.P - 1)
        return self.S * self.K + 2 * self.m * (self.P - 1)


def picks_by_expert(setup, ids):
    """In order of source rank, token and k."""
    picks = defaultdict(list)
    for source, own in enumerate(ids):
        for token, chosen in enumerate(own.tolist()):
            for k, expert in enumerate(chosen):
                if 0 <= expert < setup.m * len(ids):
                    picks[expert].append((source, token, k))
    return picks


def first_largest(values, among):
    return max(among, key=lambda index: (values[index], -index))


def balanced_shares(setup, counts, ranks):
    """shares[expert][rank]: the rows that exact balance puts there."""
    everyone, homes = range(ranks), [range(r * setup.m, (r + 1) * setup.m) for r in range(ranks)]
    even, remainder = divmod(sum(counts), ranks)
    surplus = [sum(counts[e] for e in homes[r]) - even - (r < remainder) for r in everyone]
    quotas = [[0] * ranks for _ in everyone]
    while max(surplus) > 0:
        donor, receiver = surplus.index(max(surplus)), surplus.index(min(surplus))
        quotas[donor][receiver] = -surplus[receiver]
        surplus[donor] += surplus[receiver]
        surplus[receiver] = 0

    left, shares = list(counts), [[0] * ranks for _ in counts]
    for home, quota in enumerate(quotas):
        while any(quota):
            receiver, expert = first_largest(quota, everyone), first_largest(left, homes[home])
            moved = min(quota[receiver], left[expert])
            shares[expert][receiver] += moved
            quota[receiver] -= moved
            left[expert] -= moved
        for expert in homes[home]:
            shares[expert][home] = left[expert]
    return shares


def destinations(setup, ids):
    """The rank that computes each pick, with balance exact or off."""
    picks, ranks = picks_by_expert(setup, ids), len(ids)
    if setup.balance == "off":
        return {pick: expert // setup.m for expert in picks for pick in picks[expert]}
    shares = balanced_shares(setup, [len(picks[e]) for e in range(setup.m * ranks)], ranks)
    result = {}
    for expert, share in enumerate(shares):
        dealt = [rank for rank, rows in enumerate(share) for _ in range(rows)]
        result.update(zip(picks[expert], dealt, strict=True))
    return result


def lay_out(setup, ids, destination):
    """Each rank's tables, and the picks and first row of every group."""
    ranks, slots = len(ids), setup.slots
    experts = setup.m * ranks
    arrivals = [defaultdict(list) for _ in ids]
    for expert, picks in picks_by_expert(setup, ids).items():
        for pick in picks:
            arrivals[destination[pick]][expert].append(pick)
    foreign = [
        sorted((e for e in here if e // setup.m != rank), key=lambda e: (-len(here[e]), -e))
        for rank, here in enumerate(arrivals)
    ]
    copies = [(guests + [-1] * slots)[:slots] for guests in foreign]
    exported = Counter(expert // setup.m for row in copies for expert in row)

    tables, groups = [], []
    for rank, here in enumerate(arrivals):
        unmoved = [-1 if expert in copies[rank] else expert for expert in range(experts)]
        end, ends, padding = 0, [], []
        for expert in unmoved + copies[rank]:
            picks = here.get(expert, [])
            groups.append((rank, end, picks))
            spare = -len(picks) % setup.P
            padding.append([end + len(picks), spare] if spare else [0, 0])
            end += len(picks) + spare
            ends.append(end)
        tables.append(
            {
                "cu_seqlens": ends,
                "experts_to_copy": copies,
                "zero_fill_ranges": padding,
                "remote_stats": [len(foreign[rank]), exported[rank]],
            }
        )
    return tables, groups


def places_in_order(groups):
    """The (rank, row) of each pick."""
    return {
        pick: (rank, row) for rank, start, picks in groups for row, pick in enumerate(picks, start)
    }


def encode(setup, ranks, places):
    """Each rank's dst, and on each rank the rows that repeat each primary row."""
    capacity = setup.capacity(ranks)
    dst = [[SKIPPED] * (setup.S * setup.K) for _ in range(ranks)]
    repeats, primaries = [defaultdict(list) for _ in range(ranks)], {}
    for (source, token, k), (rank, row) in sorted(places.items()):
        primary, value = primaries.setdefault((source, token, rank), row), rank * capacity + row
        dst[source][token * setup.K + k] = value if primary == row else -value - 1
        if primary != row:
            repeats[rank][primary].append(row)
    return dst, [dict(rows) for rows in repeats]


def decode(dst, tokens, top_k, capacity):
    """The rank and the row of one rank's [T, K] picks; the rank is -1 for a skipped one."""
    dst = dst[: tokens * top_k].view(tokens, top_k).long()
    value = torch.where(dst < 0, -dst - 1, dst)
    return (value // capacity).masked_fill(dst == SKIPPED, -1), value % capacity


def dispatch(places, values, capacity):
    """Moves [T, K, ...] values to the places that ``decode`` gave. Other rows are zeros."""
    result = values[0].new_zeros(len(places), capacity, *values[0].shape[2:])
    for (rank, row), own in zip(places, values, strict=True):
        result[rank[rank >= 0], row[rank >= 0]] = own[rank >= 0]
    return result


def gather(place, rows):
    """One rank's [T, K, ...] values from the [R, C, ...] rows; zeros for a skipped pick."""
    rank, row = place
    values = rows[rank, row]
    values[rank < 0] = 0
    return values


def combine(rank, terms, dtype):
    """Sums [T, K, H] terms in their own type, rounding to `dtype` where several share a rank."""
    total, top_k = torch.zeros_like(terms[:, 0]), rank.shape[1]
    for k in range(top_k):
        together = (rank == rank[:, k, None]) & (rank >= 0)
        local = torch.zeros_like(total)
        for j in range(k, top_k):
            local += torch.where(together[:, j, None], terms[:, j], 0)
        local = torch.where(together.sum(1, keepdim=True) > 1, local.to(dtype).to(local), local)
        primary = together[:, k] & ~together[:, :k].any(1)
        total += torch.where(primary[:, None], local, 0)
    return total


def reduce_gradients(table, gradient, slots):
    """[E, ...] after adding the [R, B, ...] slots, and the slots afterwards."""
    gradient, table = gradient.clone(), torch.as_tensor(table)
    for rank, slot in (table >= 0).nonzero().tolist():
        gradient[table[rank, slot]] += slots[rank, slot]
    cleared = slots.clone()
    cleared[table >= 0] = 0
    return gradient, cleared
