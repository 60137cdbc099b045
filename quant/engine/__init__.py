"""The routed experts of a MoE layer, computed on their packed bytes."""
