"""MiniMax H3, whole and pruned. Its makers' shards have ComfyUI's names, with q, k and v for each head in turn."""

from dataclasses import replace

import torch

from .flux import QKV
from .table import Config, Family, KeyMapping, copied, equal_qkv, precise, same, within


def _rope_frequencies(config: Config) -> torch.Tensor:
    given = copied("rope_freq_dim", "rope_theta")(config)
    count = min(max(int(given.get("rope_freq_dim", 16)), 1), 1024)
    exponents = torch.arange(count, dtype=torch.float64, device="cpu") / count
    return torch.pow(given.get("rope_theta", 10000.0), -exponents).float()


_BLOCK = (
    *same("norm1", "norm2"),
    KeyMapping("attn.qkv_proj", QKV, split=equal_qkv, per_head=("q_norm", "norm_q")),
    KeyMapping("attn.q_norm", "attn.norm_q"),
    KeyMapping("attn.k_norm", "attn.norm_k"),
    KeyMapping("attn.out_proj", "attn.to_out.0"),
    KeyMapping("mlp.fc1", "ff.net.0.proj", swapped=True),
    KeyMapping("mlp.fc2", "ff.net.2"),
)
_SHARED = (
    KeyMapping("video_patch_proj", "proj_in"),
    KeyMapping("audio_patch_proj", "audio_proj_in"),
    KeyMapping("condition_proj", "context_embedder"),
    KeyMapping("rope.inv_freq", optional=True, computed=_rope_frequencies),
    *precise(*within("token_refiner.blocks.#", "token_refiner.refiner_blocks.#", *_BLOCK)),
    KeyMapping("token_refiner.final_norm"),
    *within("blocks.#", "transformer_blocks.#", *_BLOCK),
    KeyMapping("final_layer.norm", "norm_out.norm"),
    KeyMapping("final_layer.adaln_proj.linear", "norm_out.linear"),
    KeyMapping("final_layer.video_out", "proj_out"),
    KeyMapping("final_layer.audio_out", "audio_proj_out"),
)
_MODULATION = KeyMapping("blocks.#.adaln_proj.linear", "transformer_blocks.#.adaln_proj.linear")

H3 = Family(
    "h3",
    "MiniMax H3",
    markers=(
        ("video_patch_proj", "audio_patch_proj"),
        ("final_layer.video_out", "final_layer.audio_out"),
        ("audio_proj_in", "token_refiner.final_norm"),
        ("audio_proj_out", "transformer_blocks.0.adaln_proj.linear"),
    ),
    depths={"blocks": "num_layers"},
    published={5376: (50,)},
    settings=copied("norm_eps", "qk_norm_eps", "final_norm_eps", "rope_freq_dim", "rope_theta"),
    original_class="MiniMaxH3DiTModel",
    reads_pipeline_vae=False,
    mappings=(
        *_SHARED,
        KeyMapping("time_embedder.proj_in", "time_embedder.linear_1"),
        KeyMapping("time_embedder.proj_out", "time_embedder.linear_2"),
        _MODULATION,
    ),
)
# The modulation is two fifths of the whole model. The pruned one has a few columns of it, which stay as they are.
H3_PRUNED = replace(
    H3,
    markers=(("adaln_t_table", "video_patch_proj"), ("adaln_t_table", "audio_proj_in")),
    base=H3,
    mappings=(*_SHARED, KeyMapping("adaln_t_table"), *precise(_MODULATION)),
)
