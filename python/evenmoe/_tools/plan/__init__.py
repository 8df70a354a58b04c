"""``evenmoe plan``: what balancing would do to a routing, on a cluster that is only described."""
