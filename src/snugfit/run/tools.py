"""Making the judge, the critic and the reference that a method is given, from the loaded models."""

from pathlib import Path

from snugfit.engine.critic import Critic, Translation
from snugfit.engine.model import LanguageModel, Model, ScalarModel
from snugfit.engine.reference_cache import CachedReference
from snugfit.models.weights import weight_paths
from snugfit.rewards.judge import Judge, Reward
from snugfit.rewards.model import RewardModel
from snugfit.run.assembly import Assembly
from snugfit.run.inputs import Inputs
from snugfit.run.observer import Observer


def make_judge(assembly: Assembly, inputs: Inputs) -> Judge | None:
    casting = assembly.casting
    if casting.config.rewards is None:
        return None
    rewards: list[Reward] = [*inputs.functions]
    for role in casting.reward_roles:
        model = assembly.models[role.name]
        assert isinstance(model, ScalarModel)
        name = role.name.replace("reward", "model")
        rewards.append(
            RewardModel(name, model, inputs.renderers[role.name], casting.job.longest(role))
        )
    return Judge(rewards, casting.config.rewards, inputs.renderers["policy"], assembly.tally)


def make_critic(assembly: Assembly, inputs: Inputs) -> Critic | None:
    model, job, renderers = assembly.models.get("critic"), assembly.casting.job, inputs.renderers
    if not isinstance(model, ScalarModel):
        return None
    role = assembly.casting.role("critic")
    if not role.retokenises:
        return Critic(model, None)
    limit = job.longest(role)
    prompt_limit = max(1, limit * job.prompt_tokens // job.longest(job.policy))
    return Critic(model, Translation(renderers["policy"], renderers["critic"], prompt_limit, limit))


def make_reference(
    assembly: Assembly, inputs: Inputs, observer: Observer
) -> Model | CachedReference | None:
    """Call while the policy is as the run found it: for cached scores, it is the reference."""
    if assembly.choices.reference != "cached":
        return assembly.models.get("reference")
    policy, batches_of = assembly.models["policy"], assembly.casting.method.reference_batches
    assert isinstance(policy, LanguageModel) and batches_of is not None
    reference = CachedReference(_reference_identity(assembly))
    with assembly.meter.stretch("reference"):
        for step in range(1, inputs.steps + 1):
            observer.doing("Scoring the reference", (step - 1) / inputs.steps)
            for batch in batches_of(inputs.training.of_step(step)):
                reference.fill(batch, policy)
        for examples in inputs.held_out_batches():
            for batch in batches_of(examples):
                reference.fill(batch, policy)
    return reference


def _reference_identity(assembly: Assembly) -> str:
    casting = assembly.casting
    source = casting.sources["policy"]
    files: list[Path] = [] if source.random_seed is not None else weight_paths(source.model.base)
    if adapter := casting.adapters.get("policy"):
        files += adapter.files()
    stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    numbers = (assembly.choices.precision, casting.job.quantize, assembly.ranks.device.type)
    return repr((source.model.config.to_json_string(), source.random_seed, stamps, numbers))
