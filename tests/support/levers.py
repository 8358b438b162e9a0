"""Each exact lever, pinned for a PPO job of three-block models, which has every role."""

_ALL = "recompute_blocks=3"
LEVERS = {
    "small packs": (0, ["pack_tokens=30", "head_tokens=7"]),
    "some blocks recomputed": (0, ["recompute_blocks=2"]),
    "inputs on the host": (0, [_ALL, "offload_activations=true"]),
    "mlp in chunks": (4, ["mlp_chunks=3"]),
    "optimizer on the host": (0, ["host_optimizer=policy,critic"]),
    "state in shares": (
        0,
        ["host_gradients=0.5", "host_masters=0.3", "host_moments=0.6", "park_optimizer=true"],
    ),
    "parked": (0, ["parked=policy,reference,reward,critic"]),
    "streamed frozen models": (0, ["streamed=reference,reward"]),
    "streamed under adapters": (4, [_ALL, "streamed=policy,reward"]),
    "streamed in packs only": (4, ["streamed=policy", "generate_streamed_blocks=0"]),
    "small cache": (0, ["cache_tokens=64", "decode_rows=3", "keep_cache=false"]),
    "everything": (
        0,
        [
            _ALL,
            "offload_activations=true",
            "mlp_chunks=2",
            "host_optimizer=policy,critic",
            "parked=critic,reward",
            "streamed=reference,reward",
            "pack_tokens=40",
        ],
    ),
}
"""By name: the LoRA rank that it needs, and its pins."""


def ppo_options(tiny, lora_rank):
    reward_model = tiny(num_hidden_layers=3, scalar=True, seed=1)
    return {"lora_rank": lora_rank, "reward_model": reward_model, "samples_per_prompt": 2}
