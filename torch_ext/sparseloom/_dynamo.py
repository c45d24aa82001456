"""What ``torch.compile`` must be told about ``A @ X``."""

import operator

from torch import Tensor


def keep_the_order_of_matmul() -> None:
    """Dynamo hands both ``A @ X`` and ``X @ A`` over as ``X.matmul(A)``, since its table of
    reflected operators lacks this one.

    This adds it, and has the tracing start again. Doing so at import would load Dynamo, which takes
    seconds.
    """
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP as reflected

    if operator.matmul not in reflected:
        reflected.update(dict.fromkeys([operator.matmul, operator.imatmul], Tensor.__rmatmul__))
        InstructionTranslator.current_tx().speculation_log.clear()
        raise RestartAnalysis


# As torch.compiler.assume_constant_result does: Dynamo calls the function, and does not trace it.
keep_the_order_of_matmul._dynamo_marked_constant = True  # type: ignore[attr-defined]
