"""From a user's model to a graph."""

from collections.abc import Collection

from ..config.options import require_known

ONLY_METHOD = "model"  # The name of a model's one method, as torch.export.save has it.
HOW_TO_EXPORT = "write one with torch.export.save(torch.export.export(model.eval(), example_inputs), 'model.pt2')"


def among(names: Collection[str], chosen: Collection[str]) -> list[str]:
    require_known(chosen, names, "the model has no method")
    return [name for name in names if name in chosen or not chosen]
