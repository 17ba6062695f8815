"""`explain`, which imports the compiler only when it is called, since that takes seconds."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compile import Explanation


def explain(model: Callable[..., Any], *inputs: Any, **keywords: Any) -> "Explanation":
    """Prints, and returns, each call that the backend of torch.compile makes, and what it leaves to Inductor.

    It runs copies of the model and the inputs, under the caller's autocast, and backward too if gradients are enabled.
    """
    from .compile._explain import record

    explanation = record(model, inputs, keywords)
    print(explanation)
    return explanation
