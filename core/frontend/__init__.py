"""From a user's model to a graph."""

ONLY_METHOD = "model"  # The name of a model's one method, as torch.export.save has it.
