"""What stock transformers and PEFT make of a step, to compare a trainer with."""

import copy
from pathlib import Path

import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support.tiny import EOS, stock_logprobs, stock_model


def gradients_of(loss, model, role="policy"):
    """Under the names that `step_gradients` uses."""
    names, weights = zip(*model.named_parameters(), strict=True)
    slopes = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    return {f"{role}/{name}": slope for name, slope in zip(names, slopes, strict=True)}


def of_role(tensors, role):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(f"{role}/")}


def sample_logprobs(model, samples, temperature=1.0):
    """A tensor for each logged sample."""
    return [
        stock_logprobs(model, sample["prompt_ids"], sample["completion_ids"], temperature)
        for sample in samples
    ]


def padded_logprobs(model, samples):
    """`sample_logprobs`, from one batch that is padded on the left."""
    rows = [torch.tensor(s["prompt_ids"] + s["completion_ids"]) for s in samples]
    ids = pad_sequence(rows, True, -1, "left").to(model.device)
    mask, ids = ids >= 0, ids.clamp(min=0)
    logits = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    logprobs = logits[:, :-1].float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [row[-len(s["completion_ids"]) :] for row, s in zip(logprobs, samples, strict=True)]


def stock_dpo(model, pairs, steps, lr):
    """Each step's loss, and the weights after plain gradient steps."""
    reference, losses = copy.deepcopy(model).requires_grad_(False), []

    def gain(prompt, response):
        ours, theirs = (stock_logprobs(m, prompt, [*response, EOS]) for m in (model, reference))
        return (ours - theirs).sum()

    for _ in range(steps):
        margins = torch.stack([gain(p, chosen) - gain(p, other) for p, chosen, other in pairs])
        losses.append(-logsigmoid(0.1 * margins).mean())
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), lr).step()
        model.zero_grad()
    return [loss.item() for loss in losses], model.state_dict()


def stock_classifier(folder):
    return stock_model(folder, AutoModelForSequenceClassification)


def stock_values(classifier, ids):
    """The scalar head's output after each of `ids`."""
    return classifier.score(classifier.base_model(torch.tensor([ids])).last_hidden_state)[0, :, 0]


@torch.no_grad()
def standalone_scores(folder, texts):
    """Strings or conversations, scored as a reward model's card would tell its users to."""
    if Path(folder, "adapter_config.json").exists():
        from peft import AutoPeftModelForSequenceClassification

        model = AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=1).eval()
    else:
        model = stock_classifier(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = [
        tokenizer(text) if isinstance(text, str) else tokenizer.apply_chat_template(text)
        for text in texts
    ]
    return [float(model(torch.tensor([each["input_ids"]])).logits) for each in encoded]
