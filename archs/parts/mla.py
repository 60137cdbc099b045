"""Multi-head latent attention (MLA), as in DeepSeek-V2 and its descendants."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, Self

from ggufsmith.archs import cuts, kinds
from ggufsmith.archs.builder import Block, Builder
from ggufsmith.archs.config import Hparams
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.parts.dense import projection, projection_back
from ggufsmith.archs.parts.fields import EVEN_HEADS, NO_ATTENTION_BIAS, NO_MLP_BIAS, Decoder
from ggufsmith.archs.rope import Rope
from ggufsmith.archs.rope_scaling import Section, Yarn, yarn_gain
from ggufsmith.archs.settings import Field, Limit, Setting, Without
from ggufsmith.archs.view import View, concat


class Mla(Decoder, Protocol):
    """What `mla_fields` adds."""

    eps: float
    q_rank: int | None
    kv_rank: int
    nope: int
    rotary: int
    value_dim: int


@dataclass(frozen=True)
class MlaYarn(Yarn):
    """YaRN whose `mscale_all_dim` also scales the attention logits.

    llama.cpp has one gain for the rotated part, and multiplies it by a second for the logits.
    """

    @classmethod
    def read(cls, section: Section, h: Hparams) -> Self | None:
        yarn = super().read(section, h)
        # The second gain grows with the factor's logarithm, so at a factor of 1 it cannot undo the first.
        if yarn and yarn.factor == 1 and yarn.gain != 1:
            why = "at a factor of 1 llama.cpp would also apply it to the unrotated part of a head"
            section.config.refuse(section.key("attention_factor"), yarn.gain, why)
        return yarn

    @staticmethod
    def base_gain(factor: float, weight: float) -> float:
        """The rotated part's gain before `attn_factor`, if the log multiplier is a tenth of `weight`."""
        return 1.0 if weight else yarn_gain(factor)

    def unusual_betas(self, section: Section) -> None:
        # Kimi-K2 is published so.
        section.config.notes.append(
            "llama.cpp does not read YaRN's betas from the file, and is wrong unless you run it with "
            f"--yarn-beta-fast {self.beta_fast or 32:g} --yarn-beta-slow {self.beta_slow or 1:g}"
        )

    def keys(self) -> dict[str, Any]:
        weight = self.mscale_all_dim or 0.0
        if self.gain != 1 and self.factor > 1:
            weight = (yarn_gain(self.factor, weight) / self.gain - 1) / (0.1 * math.log(self.factor))
        keys = super().keys()
        keys.pop("rope.scaling.attn_factor", None)
        if (unusual := self.gain / self.base_gain(self.factor, weight)) != 1:
            keys["rope.scaling.attn_factor"] = unusual
        if weight:
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * weight
        return keys

    @classmethod
    def recover(cls, file: FileFacts) -> dict[str, Any] | None:
        section = super().recover(file)
        if section is None or section["factor"] <= 1:
            return section
        factor, weight = section["factor"], file.key("rope.scaling.yarn_log_multiplier", 0.0) * 10
        gain = file.key("rope.scaling.attn_factor", 1.0) * cls.base_gain(factor, weight)
        all_dim = round((gain * yarn_gain(factor, weight) - 1) / (0.1 * math.log(factor)), 6) + 0.0
        section.pop("attention_factor", None)
        usual = all_dim and math.isclose(gain, 1, rel_tol=1e-6)
        return (
            section
            | {"mscale_all_dim": all_dim}
            | ({"mscale": all_dim} if usual else {"attention_factor": gain})
        )


class _UnitMscaleYarn(MlaYarn):
    """Outside `deepseek2`, llama.cpp takes `mscale` for 1, and not for `mscale_all_dim`."""

    @staticmethod
    def base_gain(factor: float, weight: float) -> float:
        return yarn_gain(factor) / yarn_gain(factor, weight)


def _epsilon_fault(h: Mla) -> str | None:
    # GLM-5.1 and Kimi-K2.5 are published with 1e-5.
    if h.eps <= 1e-5:
        return None
    return (
        f"rms_norm_eps is {h.eps}, which llama.cpp also uses in the latent attention's own norms, "
        "where transformers always uses 1e-6"
    )


def mla_fields(*, q_rank: int, nope: int, value: int, unit_mscale: bool = False) -> tuple[Setting, ...]:
    """These go after `decoder`'s. `h.head_dim` becomes the rotated part of a head, as in transformers."""
    return (
        Field(
            "kv_heads",
            "num_key_value_heads",
            kinds.head_size,
            lambda h: h.heads,
            from_file=lambda file: file.key("attention.head_count"),
        ),
        Without("stated_head_dim"),
        Field("head_dim", "qk_rope_head_dim", kinds.head_size, 64, gguf="rope.dimension_count"),
        Field(
            "q_rank",
            "q_lora_rank",
            kinds.size,
            q_rank,
            null=None,
            from_file=lambda f: f.key("attention.q_lora_rank") or None,
        ),
        Field(
            "kv_rank",
            "kv_lora_rank",
            kinds.size,
            512,
            gguf=("attention.kv_lora_rank", "attention.value_length"),
        ),
        Field(
            "nope",
            "qk_nope_head_dim",
            kinds.head_size,
            nope,
            from_file=lambda file: file.key("attention.key_length_mla") - file.key("rope.dimension_count"),
        ),
        Field("value_dim", "v_head_dim", kinds.head_size, value, gguf="attention.value_length_mla"),
        Rope(scalings=(_UnitMscaleYarn if unit_mscale else MlaYarn,)),
        NO_ATTENTION_BIAS,
        NO_MLP_BIAS,
        Without(EVEN_HEADS.name),
        Limit("latent epsilon", _epsilon_fault),
    )


def mla_keys(h: Mla, m: Builder) -> None:
    """llama.cpp caches the latent vector as one KV head."""
    m.keys["vocab_size"] = h.vocab
    m.keys["attention.head_count_kv"] = 1
    m.keys["attention.q_lora_rank"] = h.q_rank or 0
    m.keys["attention.key_length"] = h.kv_rank + h.rotary
    m.keys["attention.key_length_mla"] = h.nope + h.rotary


def _pair_tails(view: View, heads: int, tail: int) -> View:
    """Reorders the last `tail` rows of each head from two halves to adjacent pairs."""
    rows, columns = view.shape
    plain, rotated = view.reshape(heads, rows // heads, columns).split(1, rows // heads - tail, tail)
    paired = rotated.reshape(heads, 2, tail // 2, columns).permute(0, 2, 1, 3).reshape(heads, tail, columns)
    return concat([plain, paired], 1).reshape(rows, columns)


def mla_attention(h: Mla, b: Block, *, interleaved: bool = True) -> None:
    b = b.within("self_attn")
    queries = (cuts.heads(h.heads, h.nope + h.rotary),)

    def paired(view: View, heads: int = h.heads) -> View:
        return view if interleaved else _pair_tails(view, heads, h.rotary)

    if h.q_rank:
        b["attn_q_a"] = b.take("q_a_proj.weight", h.q_rank, h.hidden)
        b["attn_q_a_norm"] = b.take("q_a_layernorm.weight", h.q_rank)
        projection(b, "attn_q_b", "q_b_proj", queries, h.q_rank, adjust=paired)
    else:
        projection(b, "attn_q", "q_proj", queries, h.hidden, adjust=paired)
    b["attn_kv_a_mqa"] = paired(b.take("kv_a_proj_with_mqa.weight", h.kv_rank + h.rotary, h.hidden), 1)
    b["attn_kv_a_norm"] = b.take("kv_a_layernorm.weight", h.kv_rank)
    if b.has("embed_q.weight"):
        # MLX parts the matrix as llama.cpp does.
        keys = b.take("embed_q.weight", h.heads, h.kv_rank, h.nope)
        values = b.take("unembed_out.weight", h.heads, h.value_dim, h.kv_rank)
    else:
        both = b.take("kv_b_proj.weight", h.heads * (h.nope + h.value_dim), h.kv_rank)
        keys, values = both.reshape(h.heads, h.nope + h.value_dim, h.kv_rank).split(1, h.nope, h.value_dim)
        keys = keys.transposed()
    by_head = cuts.Cut(-3, (cuts.heads(h.heads, 1),))
    b.put("attn_k_b", keys, by_head)
    b.put("attn_v_b", values, by_head)
    projection_back(b, "attn_output", "o_proj", h.hidden, cuts.heads(h.heads, h.value_dim))
