"""Hands the adapters of peft's ``target_parameters`` to ``experts``, as their two factors.

peft would add each update to its weights before every call. It is optional, and never imported here
unless the program has imported it.

Hosts may use the names below, and nothing else of this package.
"""

from evenmoe._peft.adapters import lora_arguments
from evenmoe._peft.patches import watch_for_peft
from evenmoe._peft.targets import Matrix, describe_with

__all__ = ["Matrix", "describe_with", "lora_arguments", "watch_for_peft"]
