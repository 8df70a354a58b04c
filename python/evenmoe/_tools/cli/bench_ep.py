"""The options of ``evenmoe bench --suite ep``."""

import argparse
from typing import TypeVar

from evenmoe._tools.bench import ep_suite
from evenmoe._tools.bench.ep_setting import Setting
from evenmoe._tools.bench.ranks import TIMEOUTS
from evenmoe._tools.bench.workload import Shape
from evenmoe._tools.cli import options
from evenmoe._torch.limits import MAX_ROWS

Value = TypeVar("Value")

# The shape, and tokens a rank.
_DEFAULTS = {
    "cuda": (Shape("ep", 3584, 1024, 384, 8), 4096),
    "cpu": (Shape("ep", 256, 128, 96, 4), 1024),
}
_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "The ranks are threads. --shapes and --tokens take one value."
    add = parser.add_argument_group("with --suite ep", about).add_argument
    add("--ranks", type=options.count, default=8, help="also for --suite shuffle (default: 8)")
    parts, balances = [*ep_suite.PARTS], options.BALANCES
    about = "overlap is the layer with and without it, forward and backward; all_to_all is the"
    about += " collective transport beside a plain layer, on CPU processes"
    about += " (default: the others)"
    add("--parts", nargs="+", choices=[*parts, *ep_suite.FURTHER_PARTS], default=parts, help=about)
    about = f"{options.MAXVIO_HELP} (default: 0.2 1 10 20)"
    add("--maxvio", nargs="+", type=options.maxvio, default=[0.2, 1.0, 10.0, 20.0], help=about)
    add("--balance", nargs="+", choices=balances, default=balances, help="(default: all)")
    options.add_ranks(add)
    add("--owner", type=int, default=0, help="whose experts prefetch and reduce move (default: 0)")
    add("--rounds", type=options.count, default=2, help="of the layer's modes (default: 2)")
    add("--copy-cost", type=options.count, help="for auto (default: measured)")
    add("--num-sms", type=options.count, help="for traffic between ranks (default: the buffer's)")
    about = "for --parts overlap: also emulate a link of this speed from each rank, on a GPU"
    add("--link-gbps", type=options.count, help=about)
    add("--timeout", type=options.seconds, help="for a peer (default: 10 s on a GPU, else 100)")


def main(arguments: argparse.Namespace) -> int:
    shape, tokens = _DEFAULTS[arguments.device.type]
    shape, ranks = _single("--shapes", arguments.shapes, shape), arguments.ranks
    if ranks < 2:
        raise ValueError(f"expected --ranks to be at least 2, got {ranks}")
    options.check_ranks(ranks, shape)
    tokens = _single("--tokens", arguments.tokens, tokens)
    for balance in arguments.balance:
        options.check_buffer(ranks, shape, tokens, balance)
    options.check_memory(arguments, shape, ranks * tokens, packed=False)
    options.check_range("--copy-cost", arguments.copy_cost or 0, 0, MAX_ROWS)
    if not 0 <= arguments.owner < ranks:
        raise ValueError(f"expected --owner to be from 0 to {ranks - 1}, got {arguments.owner}")
    if "all_to_all" in arguments.parts and arguments.device.type != "cpu":
        raise ValueError(f"expected --device cpu with --parts all_to_all, got {arguments.device}")
    if arguments.link_gbps and ("overlap" not in arguments.parts or arguments.device.type == "cpu"):
        got = f"--parts {' '.join(arguments.parts)} on {arguments.device}"
        raise ValueError(f"expected --parts overlap on a GPU with --link-gbps, got {got}")
    setting = Setting(
        devices=options.rank_devices(arguments),
        dtype=arguments.dtype,
        shape=shape,
        tokens=tokens,
        maxvios=arguments.maxvio,
        balances=arguments.balance,
        owner=arguments.owner,
        rounds=arguments.rounds,
        seconds=arguments.seconds or _SECONDS,
        timeout=arguments.timeout or TIMEOUTS[arguments.device.type],
        num_sms=arguments.num_sms,
        copy_cost=arguments.copy_cost,
        transport=arguments.transport,
        link_gbps=arguments.link_gbps,
    )
    return 0 if ep_suite.run(setting, arguments.parts, arguments.json) else 1


def _single(option: str, values: list[Value] | None, default: Value) -> Value:
    if values and len(values) > 1:
        raise ValueError(f"expected {option} to have one value with --suite ep, got {len(values)}")
    return values[0] if values else default
