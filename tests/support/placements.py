"""Driving a job's optimizer with known gradients, beside PyTorch's own in fp32."""

import torch

from snugfit.distributed.sharding import local_region

from support.jobs import masters

SETTINGS = {"lr": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5}
PLACEMENTS = {
    "on the device": ["host_optimizer=none"],
    "on the host": ["host_optimizer=policy"],
    "in shares": ["host_gradients=0.4", "host_masters=0.7", "host_moments=0.5"],
    "only gradients on the host": ["host_gradients=1", "host_masters=0", "host_moments=0"],
}
PLAIN_RULES = {"adamw": torch.optim.AdamW, "rmsprop": torch.optim.RMSprop, "sgd": torch.optim.SGD}
_PACKS = 2


def _drawn(optimizer, step, pack):
    """Whole gradients that every compute type holds exactly. Some weights get none at times."""
    device = next(iter(optimizer.parameters.values())).device
    generator = torch.Generator(device).manual_seed(step * _PACKS + pack)
    for index, (name, weight) in enumerate(optimizer.parameters.items()):
        codes = torch.randint(-99, 100, weight.shape, generator=generator, device=device)
        if (index + step) % 5 and (index + step + pack) % 7:
            yield name, codes / 2 ** (12 + step % 4)


def drive(trainer, steps, role="policy"):
    """Every rank adds each gradient once for each copy of its weight. Returns the norms."""
    optimizer, norms = trainer.optimizers[role], []
    for step in steps:
        for pack in range(_PACKS):
            trainer.models[role].trunk.use()
            loss = 0
            for name, gradient in _drawn(optimizer, step, pack):
                weight = optimizer.parameters[name]
                own = weight.to_local() if hasattr(weight, "to_local") else weight
                loss += (own.float() * gradient[local_region(weight)]).sum()
            optimizer.backward(loss)
        norms.append(optimizer.step(0.0))
    return norms


def plain_steps(trainer, start, steps, rule="adamw", role="policy"):
    """The weights and norms that PyTorch makes of the same gradients, from the masters `start`."""
    optimizer = trainer.optimizers[role]
    device, options = trainer.ranks.device, optimizer.options
    weights = {n: start[f"{role}/{n}"].to(device, copy=True) for n in optimizer.parameters}
    groups = [
        {"params": [w for w in weights.values() if (w.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, options.weight_decay), (False, 0.0))
    ]
    plain, norms = PLAIN_RULES[rule](groups, lr=options.lr), []
    for step in steps:
        for weight in weights.values():
            weight.grad = torch.zeros_like(weight)
        for pack in range(_PACKS):
            for name, gradient in _drawn(optimizer, step, pack):
                weights[name].grad += gradient * trainer.ranks.size
        norms += [float(torch.nn.utils.clip_grad_norm_(weights.values(), options.max_grad_norm))]
        plain.step()
    return {f"{role}/{name}": weight.cpu() for name, weight in weights.items()}, norms


def assert_follows_pytorch(trainer, rule="adamw", role="policy", steps=range(20)):
    start = masters(trainer)
    norms = drive(trainer, steps, role)
    expected, expected_norms = plain_steps(trainer, start, steps, rule, role)
    torch.testing.assert_close(norms, expected_norms, rtol=1e-4, atol=0)
    found = masters(trainer)
    torch.testing.assert_close(
        {name: found[name] for name in expected}, expected, rtol=2e-6, atol=2e-7
    )

    optimizer = trainer.optimizers[role]
    trainer.models[role].trunk.use()
    for name, weight in optimizer.parameters.items():
        own = weight.to_local() if hasattr(weight, "to_local") else weight
        master = found[f"{role}/{name}"][local_region(weight)]
        nearest = (master.to(weight.dtype).float() - master).abs()
        assert torch.equal((own.detach().float().cpu() - master).abs(), nearest)
