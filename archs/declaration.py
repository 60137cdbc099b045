"""What an architecture is, and what comes of applying one to a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Builder
from ggufsmith.archs.config import Config, Hparams
from ggufsmith.archs.cuts import Cut
from ggufsmith.archs.rope import Rope
from ggufsmith.archs.settings import Setting
from ggufsmith.archs.tensor_usage import TEXT_MODEL_WRAPPERS, Shapes, TensorUsage
from ggufsmith.archs.traits import Router, Tokenizer
from ggufsmith.archs.view import View
from ggufsmith.errors import SourceError, UnsupportedError

# Its first argument is an `Hparams`, under whichever type the family gives it.
Describe = Callable[[Any, Builder], None]
FileKind = Literal["text", "embedding", "projector", "adapter", "draft"]
# A checkpoint is a model of one of these kinds. The others are companions of such a file.
MAIN_KINDS: tuple[FileKind, ...] = ("text", "embedding")
# The `general.type` of the files that are not a "model". They have no vocabulary.
GENERAL_TYPES: dict[FileKind, str] = {"projector": "mmproj", "adapter": "adapter"}

_TOWERS = (
    r"(model\.)?(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|mm_projector|connector)\."
)


@dataclass(frozen=True)
class Architecture:
    name: str
    # The first class and the first model type are the text model's own, which `restore` writes.
    classes: tuple[str, ...]
    model_types: tuple[str, ...]
    settings: tuple[Setting, ...]
    describe: Describe
    # The prefix that a checkpoint of the base model lacks.
    body: str
    # Whether llama.cpp loads `ffn_gate_up_exps` for it.
    fuses_gate_up: bool
    file_kind: FileKind = "text"
    # A published model of the family.
    hub_id: str | None = None
    router: Router | None = None
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    # What llama.cpp takes an absent key for, where that is particular to this architecture.
    key_defaults: Mapping[str, Any] = field(default_factory=dict)
    # Which matrices transformers holds as [in, out]. An adapter's factors lie the same way round.
    inputs_first: Literal["layers", "experts"] | None = None
    # Parts of published tensor names, each with its spelling in a live model, which adapters use.
    live_names: Mapping[str, str] = field(default_factory=dict)
    # Whether llama.cpp build 9222 lacks the architecture.
    newer_build: bool = False


@dataclass(frozen=True)
class Declared:
    """Plain data, which pickles. An `Architecture` does not."""

    architecture: str
    file_kind: FileKind
    tokenizer: Tokenizer
    # Whether the config spells the rope base in a way of its own, which transformers overlooks.
    has_own_rope_base: bool
    hparams: Hparams
    metadata: dict[str, Any]
    tensors: dict[str, View]
    # None for a kind of file that has no vocabulary.
    vocab_size: int | None
    notes: list[str]
    keep_f32: set[str]
    cuts: dict[str, Cut]
    # The source names of (head, embedding), if the config ties them and both are stored. transformers then
    # ties them only if they are equal, so the head is kept. Whoever finds them equal may declare without it.
    stored_tie: tuple[str, str] | None = None
    needs_newer_build: tuple[str, ...] = ()


def architecture(
    name: str,
    classes: str | tuple[str, ...],
    *settings: Setting,
    model_type: str | tuple[str, ...],
    body: str = "model",
    fuses_gate_up: bool = False,
    file_kind: FileKind = "text",
    hub_id: str | None = None,
    router: Router | None = None,
    tokenizer: Tokenizer | None = None,
    key_defaults: Mapping[str, Any] | None = None,
    inputs_first: Literal["layers", "experts"] | None = None,
    live_names: Mapping[str, str] | None = None,
    newer_build: bool = False,
) -> Callable[[Describe], Architecture]:
    """Makes an architecture of a function that describes its tensors.

    `name` is llama.cpp's, and `classes` and `model_type` are those of config.json.
    `Architecture` explains the other arguments.
    """

    def decorate(describe: Describe) -> Architecture:
        return Architecture(
            name,
            (classes,) if isinstance(classes, str) else classes,
            (model_type,) if isinstance(model_type, str) else model_type,
            tuple({setting.name: setting for setting in settings}.values()),
            describe,
            body,
            fuses_gate_up,
            file_kind,
            hub_id,
            router,
            tokenizer or Tokenizer(),
            key_defaults or {},
            inputs_first,
            live_names or {},
            newer_build,
        )

    return decorate


def _read_config(architecture: Architecture, raw: Mapping[str, Any]) -> tuple[Config, Hparams]:
    if not isinstance(raw, Mapping):
        raise SourceError("config.json must hold an object")
    config, h = Config(raw), Hparams()
    for setting in architecture.settings:
        setting.read(config, h)
    if not config.problems:
        for setting in architecture.settings:
            setting.check(config, h)
    if config.problems:
        raise SourceError(*config.problems, *config.refusals)
    return config, h


def _fits(value: Any) -> bool:
    if isinstance(value, float):
        return abs(value) <= kinds.F32_MAX
    return not isinstance(value, int) or 0 <= value <= kinds.U32_MAX


def _vocab_size(architecture: Architecture, h: Hparams, m: Builder) -> int | None:
    if architecture.file_kind in GENERAL_TYPES:
        return None
    embedding = m.tensors.get("token_embd.weight")
    return int(h.vocab) if embedding is None else embedding.shape[0]


def declare(
    architecture: Architecture,
    config: Mapping[str, Any],
    shapes: Shapes | None,
    *,
    fuse_gate_up: bool = False,
    mtp: bool = True,
) -> Declared:
    """Maps a checkpoint, given by its config and tensor shapes, to GGUF keys and tensors.

    Without shapes, the checkpoint is taken to be in the published layout.
    """
    reader, h = _read_config(architecture, config)
    if fuse_gate_up and not architecture.fuses_gate_up:
        reader.refusals.append(
            f"llama.cpp cannot load fused gate and up experts for {architecture.name}: "
            "convert without --fuse-gate-up-exps"
        )
    if reader.refusals:
        raise UnsupportedError(*reader.refusals)

    keys = {key: value for setting in architecture.settings for key, value in setting.keys(h).items()}
    is_projector = architecture.file_kind == "projector"
    wrappers = (f"model.{architecture.body}.",) if is_projector else TEXT_MODEL_WRAPPERS
    m = Builder(TensorUsage(shapes, architecture.body, wrappers), keys, fuse_gate_up=fuse_gate_up, mtp=mtp)
    if architecture.newer_build:
        m.needs_newer_build.append(f"the architecture {architecture.name}")
    architecture.describe(h, m)
    m.drop(r"(.*\.)?rotary_emb(_local)?\.(original_)?inv_freq$", "llama.cpp computes the rotary frequencies")
    if is_projector:
        m.drop(f"(?!{_TOWERS})", "the text model has a file of its own")
    else:
        why = "only the text model is converted, without its vision or audio tower"
        m.drop(_TOWERS, why, note=architecture.file_kind in MAIN_KINDS)

    problems = m.usage.problems(architecture.name)
    problems += [
        f"config.json implies {value} for {key}, which a GGUF file cannot hold"
        for key, value in keys.items()
        if not _fits(value)
    ]
    if problems:
        raise SourceError(*problems)
    return Declared(
        architecture=architecture.name,
        file_kind=architecture.file_kind,
        tokenizer=architecture.tokenizer,
        has_own_rope_base=any(isinstance(one, Rope) and one.base_keys for one in architecture.settings),
        hparams=h,
        metadata={f"{architecture.name}.{key}": value for key, value in keys.items()},
        tensors=m.tensors,
        vocab_size=_vocab_size(architecture, h, m),
        notes=reader.notes + m.notes,
        keep_f32=m.keep_f32,
        cuts=m.cuts,
        stored_tie=m.stored_tie,
        needs_newer_build=tuple(m.needs_newer_build),
    )
