"""`graphs=True`: each repeated layer's forward and backward are replayed from CUDA graphs.

The model's own Python still calls each layer, and Dynamo's guards still run, so a change is noticed before a replay.
Nothing in a graph's memory is ever given to the user: results and gradients are copied out.

- A `Recording` is one layer at one shape.
- A `Tape` is the recordings of like layers in the order of one forward. What each keeps for backward lies apart.
- A `Lane` is the memory that the tapes of all shapes share. It serves one forward at a time, until that forward's
  backward is done, so a second forward before then takes a second lane.
"""


class Uncapturable(Exception):
    """The layer has to run uncaptured. The message says why."""
