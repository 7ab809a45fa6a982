"""Makes saved tensors again in backward: the door to the C++ engine, and the budget planner."""
