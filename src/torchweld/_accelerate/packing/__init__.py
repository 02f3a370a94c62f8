"""`pack=True`: a layer runs on a batch's real tokens only, laid end to end as one row.

Dynamo reads the layer on the padded batch, so its guards and constants are those of the model as it is written. The
packed graph is made from that one, by following the batch and token dimensions through it.
"""


class Unpackable(Exception):
    """The layer, or this batch, has to run padded. The message says why."""
