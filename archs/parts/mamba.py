"""The Mamba-2 mixer."""

from typing import Protocol

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block
from ggufsmith.archs.config import Config, Hparams
from ggufsmith.archs.parts.arithmetic import negative_exp
from ggufsmith.archs.parts.fields import Decoder
from ggufsmith.archs.settings import Field, Require, Setting

Spelled = tuple[str | tuple[str, ...], int]
# An upper limit that stands for none, in a config whose writer could not spell infinity.
_NO_LIMIT = 1e9
_ODD_STATE = "a Mamba state whose size does not divide the mixer's width"


class Mamba(Decoder, Protocol):
    """What `mamba_fields` adds. The family gives `inner`, the width of all heads together."""

    kernel: int
    state: int
    mamba_heads: int
    mamba_groups: int
    inner: int


class _Mixer(Setting):
    name = "mamba"

    def read(self, config: Config, h: Hparams) -> None:
        for key in "time_step_limit", "mamba_dt_limit":
            match config.raw.get(key):
                case None | [0, {"__float__": "Infinity"} | "Infinity"]:
                    pass
                case [0, int(most) | float(most)] if most >= _NO_LIMIT:
                    pass
                case limits:
                    config.refuse(key, limits, "llama.cpp does not limit Mamba's time steps")

    def check(self, config: Config, h: Hparams) -> None:
        if h.inner % h.mamba_heads or h.mamba_heads % h.mamba_groups:
            config.problems.append(
                f"config.json: {h.inner} channels cannot form {h.mamba_heads} Mamba heads "
                f"in {h.mamba_groups} groups"
            )

    def keys(self, h: Hparams) -> dict[str, int]:
        return {"ssm.inner_size": h.inner}


def mamba_fields(
    *, kernel: Spelled, state: Spelled, heads: Spelled, groups: Spelled, conv_bias: str, bias: str
) -> tuple[Setting, ...]:
    """Each size is given by its spellings and its default, and each flag by its key."""
    return (
        Field("kernel", kernel[0], kinds.head_size, kernel[1], gguf="ssm.conv_kernel"),
        Field("state", state[0], kinds.head_size, state[1], gguf="ssm.state_size"),
        Field("mamba_heads", heads[0], kinds.head_size, heads[1], gguf="ssm.time_step_rank"),
        Field("mamba_groups", groups[0], kinds.head_size, groups[1], gguf="ssm.group_count"),
        Require(conv_bias, True, why="llama.cpp always adds a bias after Mamba's convolution"),
        Require(bias, False, None, why="llama.cpp has no place for biases in Mamba's projections"),
        _Mixer(),
    )


def mamba_mixer(h: Mamba, b: Block) -> None:
    """`b` is the mixer's module. Tensor parallelism leaves it whole."""
    if h.inner % h.state and _ODD_STATE not in b.model.needs_newer_build:
        b.model.needs_newer_build.append(_ODD_STATE)
    channels = h.inner + 2 * h.mamba_groups * h.state
    b["ssm_in"] = b.take("in_proj.weight", h.inner + channels + h.mamba_heads, h.hidden)
    b.put("ssm_conv1d", b.take("conv1d.weight", channels, 1, h.kernel).reshape(channels, h.kernel), f32=True)
    b["ssm_conv1d.bias"] = b.take("conv1d.bias", channels)
    b["ssm_dt.bias"] = b.take("dt_bias", h.mamba_heads)
    b.put("ssm_a", negative_exp(b.take("A_log", h.mamba_heads)).reshape(-1, 1), suffix="")
    b.put("ssm_d", b.take("D", h.mamba_heads).reshape(-1, 1), suffix="")
    b["ssm_norm"] = b.take("norm.weight", h.inner).reshape(h.mamba_groups, -1)
    b["ssm_out"] = b.take("out_proj.weight", h.hidden, h.inner)
