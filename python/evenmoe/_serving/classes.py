"""Subclasses of an engine's own classes, which are known only when it builds a layer."""

_made: dict[tuple[type, type], type] = {}


def mixed(ours: type, theirs: type) -> type:
    """Of both, under the name of theirs, by which the engine's loaders tell the schemes apart."""
    if (ours, theirs) not in _made:
        _made[ours, theirs] = type(theirs.__name__, (ours, theirs), {"__module__": ours.__module__})
    return _made[ours, theirs]
