"""The source's own logits, from transformers in f32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from ggufsmith.base import system
from ggufsmith.base.context import Context
from ggufsmith.model.loading import Model
from ggufsmith.runner.layer_stream import LayerStream
from ggufsmith.runner.skeleton import Skeleton
from ggufsmith.runner.torch_threads import workers

# Four bytes a weight, and two for the stored copy that it is widened from.
_BYTES_A_WEIGHT = 6


def source_logits(model: Model, ids: list[int], ctx: Context, *, as_saved: bool) -> NDArray[np.float32]:
    """`as_saved` says that no adapter or other config was laid over the checkpoint's folder.

    transformers loads the folder by itself where it can, since it then shares nothing with our conversion.
    """
    with quiet_transformers(), torch.no_grad():
        live = _loaded_by_transformers(model) if as_saved else None
        if live is not None:
            logits = live(torch.tensor([ids]), use_cache=False).logits
        else:
            ctx.note(
                "transformers ran the source a layer at a time on weights that ggufsmith read for it, as it "
                "could not load this checkpoint whole. A misreading of the checkpoint would not show."
            )
            logits = _streamed(model, ids, ctx.thread_count)
    result: NDArray[np.float32] = logits[0].float().numpy()
    return result


def streamed_logits(model: Model, ids: list[int], threads: int) -> NDArray[np.float32]:
    """On the weights that `model` holds, whatever its checkpoint's are."""
    with quiet_transformers(), torch.no_grad():
        result: NDArray[np.float32] = _streamed(model, ids, threads)[0].float().numpy()
    return result


def _loaded_by_transformers(model: Model) -> Any:
    checkpoint = model.checkpoint
    if checkpoint is None or checkpoint.folder is None or checkpoint.config.get("quantization_config"):
        return None
    needed = _BYTES_A_WEIGHT * sum(view.size for view in model.tensors.values())
    if needed > (system.available_memory() or needed):
        return None
    safely = {"trust_remote_code": False, "local_files_only": True}
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **safely)
        if model.declared and model.declared.has_own_rope_base:
            config.rope_parameters["rope_theta"] = model.declared.hparams.rope_base
        live, loading = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
            **safely,
        )
    except Exception:
        # We accept many folders that transformers does not, and it has no one class for its complaints.
        return None
    return None if loading["missing_keys"] or loading["mismatched_keys"] else live.eval()


def _streamed(model: Model, ids: list[int], threads: int) -> Any:
    skeleton = Skeleton(model, "cpu")
    with workers(threads) as pool:
        stream = LayerStream(skeleton, np.array([ids], np.int64), pool)
        for _ in skeleton.layers:
            list(stream.run_layer())
        head = skeleton.read(skeleton.weight_name(skeleton.head))
        return stream.logits(lambda hidden: hidden @ head.T, 0)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
