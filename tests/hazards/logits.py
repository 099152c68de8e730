"""What programs do with a head's output. The rule goes on the head."""

from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.hazards.case import Case, D, Does, Net, case, data, mlp, numbered

TOKENS, CLASSES = 14, 64  # the weight has 512 elements, whose bits sum to the same when all are halved
LABELS = torch.arange(TOKENS) * 5 % CLASSES


def on_the_head(step, note, steps=4):
    model = Net(mlp())
    model.head = nn.Linear(D, CLASSES)
    return Case(model, "head", numbered(step), note, steps=steps)


def logits_of(model, seed=0):
    return model.logits(data(TOKENS, D, seed=seed))


@case
def plain_cross_entropy():
    def step(model, number):
        loss = F.cross_entropy(logits_of(model), LABELS)
        loss.backward()
        return loss

    return on_the_head(step, "nothing is amiss")


@case
def no_token_selected():
    def step(model, number):
        chosen = (torch.rand(TOKENS) < 0.5) & (number != 3)
        loss = F.cross_entropy(logits_of(model)[chosen], LABELS[chosen], reduction="sum")
        loss.backward()
        return loss

    return on_the_head(step, "the gradients are zeros; an optimizer would skip a None")


@case
def gradient_of_logits_that_are_also_used_whole():
    def step(model, number):
        logits = logits_of(model)
        return torch.autograd.grad(F.cross_entropy(logits, LABELS) + 1e-3 * logits.norm(), logits)

    return on_the_head(step, "one term goes by rows and the other does not")


@case
def hook_on_logits_after_their_loss():
    def step(model, number):
        logits, seen = logits_of(model), []
        loss = F.cross_entropy(logits, LABELS)
        logits.register_hook(lambda gradient: (seen.append(gradient), gradient * 0.5)[1])
        loss.backward()
        return loss, seen

    return on_the_head(step, "the hook gets the whole gradient, once, and changes it")


@case
def operand_of_logits_refilled():
    def step(model, number):
        logits, noise, loss = logits_of(model), torch.empty(TOKENS, CLASSES), 0
        for _ in range(2):
            noise.data.normal_()
            loss = loss + F.cross_entropy(logits + noise, LABELS)
        loss.backward()
        return loss

    return on_the_head(step, "each term had its own noise, in one buffer and with one version")


@case
def logits_read_after_a_step_with_a_closure():
    def step(model, number):
        kept = []

        def closure():
            kept.append(logits_of(model))
            F.cross_entropy(kept[0], LABELS).backward()

        torch.optim.SGD(model.parameters(), 0.1).step(closure)
        return kept[0].detach().amax(-1)

    return on_the_head(step, "forward runs inside the optimizer's step, as under Lightning")


@case
def logits_read_after_the_weight_is_halved():
    def step(model, number):
        logits = logits_of(model)
        F.cross_entropy(logits, LABELS).backward()
        model.head.weight.data.mul_(0.5)
        return logits.detach().logsumexp(-1)

    return on_the_head(step, "neither a version nor a sum of bits shows the write")


@case
def head_with_spectral_norm_called_twice():
    def step(model, number):
        first, second = logits_of(model), logits_of(model, seed=1)
        loss = F.cross_entropy(first, LABELS) + F.cross_entropy(second, LABELS)
        loss.backward()
        return loss

    made = on_the_head(step, "the second call moves vectors that only the head's pre-hook reads")
    nn.utils.spectral_norm(made.model.head)
    return made


@case
def indices_of_positive_logits():
    def step(model, number):
        logits = logits_of(model)
        return torch.where(logits > 0), None in (logits,)

    return on_the_head(step, "`where` with one argument is `nonzero`, and `in` compares with None")


@case
def logits_refined_again_and_again():
    def step(model, number):
        logits = logits_of(model)
        for _ in range(4):
            logits = logits + 0.1 * logits.softmax(-1)
        loss = F.cross_entropy(logits, LABELS)
        loss.backward()
        return loss, logits

    return on_the_head(step, "each round reads the one before twice")


@case
def documents_sliced_by_a_moving_offset():
    def step(model, number):
        logits, offset, documents, rows = logits_of(model), 0, [], [0, 1]
        for length in torch.tensor([3, 5, 6]):
            documents += [logits[offset : offset + length], logits[rows]]
            offset += length
            rows[0] += 2
        loss = nn.utils.rnn.pad_sequence(documents).logsumexp(-1).sum()
        loss.backward()
        return loss

    return on_the_head(step, "the indices have changed by the time that the slices are needed whole")


@case
def teacher_swapped_in_for_one_forward():
    def step(model, number):
        model.head.weight.data.mul_(0.5)
        with torch.no_grad():
            teacher = logits_of(model)
        model.head.weight.data.mul_(2)
        student = logits_of(model).log_softmax(-1)
        loss = F.kl_div(student, teacher.softmax(-1), reduction="none").sum(-1).mean()
        loss.backward()
        return loss

    return on_the_head(step, "backward needs the teacher's logits, whose weights are gone")


@case
def perturbation_made_like_the_logits():
    def step(model, number):
        logits = logits_of(model)
        delta = torch.zeros_like(logits, requires_grad=True)
        F.cross_entropy(logits + delta, LABELS).backward()
        return delta.grad, torch.ones_like(logits).requires_grad

    return on_the_head(step, "it is a leaf of its own")


@case
def logits_kept_past_a_handwritten_update():
    def step(model, number):
        logits = logits_of(model, number)
        kept.append(logits.detach())
        (logits - kept[max(len(kept) - 2, 0)] / 2).square().sum(-1).mean().backward()
        with torch.no_grad():
            model.head.weight -= 0.1 * model.head.weight.grad

    kept = []
    return on_the_head(step, "no optimizer says that the weight is about to change")


@case
def weighted_l1_loss_of_the_logits():
    def step(model, number):
        target, weight = data(TOKENS, CLASSES, seed=1).detach(), torch.rand(TOKENS, CLASSES)
        loss = F.l1_loss(logits_of(model), target, weight=weight)
        loss.backward()
        return loss

    return on_the_head(step, "torch hands the call to a tensor subclass without `weight`")


@case
def gradient_by_detached_logits_after_a_loss():
    def step(model, number):
        logits = logits_of(model)
        F.cross_entropy(logits, LABELS).backward()
        leaf = logits.detach().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(leaf, LABELS), leaf)

    return on_the_head(step, "no part of that gradient has gone by rows")


@case
def multi_grad_hook_on_the_logits():
    def step(model, number):
        logits, seen = logits_of(model), []
        torch.autograd.graph.register_multi_grad_hook([logits], seen.extend)
        F.cross_entropy(logits, LABELS).backward()
        return seen

    return on_the_head(step, "it fires only if backward comes to the node that it took first")


@case
def targets_in_bytes():
    def step(model, number):
        logits = logits_of(model)
        loss = F.cross_entropy(logits, torch.arange(150, 150 + TOKENS, dtype=torch.uint8))
        loss.backward()
        return loss

    made = on_the_head(step, "as a byte, the ignored class -100 is 156")
    made.model.head = nn.Linear(D, 256)
    return made


@case
def strides_after_a_transpose():
    def step(model, number):
        logits = logits_of(model).view(2, -1, CLASSES)
        by_time, by_class = logits.transpose(0, 1), logits.transpose(1, 2)
        results = [
            by_time.log_softmax(-1),
            by_time.masked_fill(LABELS.view(-1, 2, 1) > 30, 0),
            by_time.exp(),
            by_time.double(),
            torch.ones(by_time.shape) * by_time,
            by_time * torch.ones(by_time.shape),
            by_class.softmax(1),
            by_class.topk(3, 1).values,
            by_class.gather(1, LABELS.view(2, 1, -1).expand(2, 2, -1)),
            by_time[..., [9, 0, 0]],
        ]
        loss = sum(each.square().mean() for each in results)
        loss.backward()
        return loss, [each.stride() for each in results]

    return on_the_head(step, "views and random draws follow a result's layout, which each op chooses")


@case
def loss_under_torchs_checkpoint():
    def penalty(logits):
        return ((logits - 1) * (LABELS[:, None] > 9)).mean(-1, keepdim=True).square().mean()

    def step(model, number):
        logits = logits_of(model)
        loss = checkpoint(penalty, logits, use_reentrant=False)
        norm = logits.detach().norm()
        loss.backward()
        return loss, norm

    return on_the_head(step, "the logits are whole by the time that torch runs the loss again")


def cross_entropy_after(change):
    def step(model, number):
        loss = F.cross_entropy(change(logits_of(model)), LABELS)
        loss.backward()
        return loss

    return step


@case
def hook_on_the_node_of_the_logits():
    def hooked(logits):
        logits.grad_fn.register_prehook(lambda gradients: (gradients[0] * 0.1,))
        return logits

    return on_the_head(cross_entropy_after(hooked), "it must be given the whole gradient")


@case
def hook_on_the_heads_last_op():
    found = on_the_head(cross_entropy_after(lambda logits: logits), "torch puts it on the output's grad_fn")
    found.model.head.register_backward_hook(lambda _, gradients, __: tuple(each * 0.1 for each in gradients))
    return found


@case
def gradient_hooks_of_the_head_that_draw():
    found = on_the_head(cross_entropy_after(lambda logits: logits), "the bias draws before the weight")
    for each in found.model.parameters():
        each.register_hook(lambda gradient: gradient * torch.rand_like(gradient))
    return found


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@case
def logits_changed_in_place_by_a_function():
    return on_the_head(cross_entropy_after(DoubleInPlace.apply), "it must return the tensor that it marked")


class Penalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.01 * ctx.saved_tensors[0]


@case
def head_whose_backward_adds_a_penalty():
    def step(model, number):
        loss = F.cross_entropy(logits_of(model)[:-4], LABELS[4:])
        loss.backward()
        return loss

    found = on_the_head(step, "rows that the loss leaves out get a gradient too")
    found.model.head = Does(lambda self, x: Penalised.apply(self.linear(x)), linear=found.model.head)
    return found


@case
def operand_edited_through_numpy_after_its_loss():
    def step(model, number):
        prior, logits, loss = torch.randn(TOKENS, CLASSES).numpy(), logits_of(model), 0
        for place in (3, 5):
            loss = loss + F.cross_entropy(logits + torch.from_numpy(prior), LABELS)
            prior[place, 7] += 9
        loss.backward()
        return loss

    return on_the_head(step, "one element changes, and no version counter moves")


def rounded_linear(linear, x, weight, bias=None):
    return linear(x, weight + ((weight * 4).round() / 4 - weight).detach(), bias)


class RoundingWeights(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return rounded_linear(function, *args) if function is F.linear else function(*args, **kwargs or {})


def quantised_by(context):
    def step(model, number):
        with context():
            return cross_entropy_after(lambda logits: logits)(model, number)

    return on_the_head(step, "an `nn.Linear` does not compute what torch's does")


@case
def linear_replaced_by_a_function_mode():
    return quantised_by(RoundingWeights)


@case
def linear_patched():
    return quantised_by(lambda: patch.object(F, "linear", partial(rounded_linear, F.linear)))


@case
def forward_of_linear_patched():
    def forward(self, x):
        return rounded_linear(F.linear, x, self.weight, self.bias)

    return quantised_by(lambda: patch.object(nn.Linear, "forward", forward))
