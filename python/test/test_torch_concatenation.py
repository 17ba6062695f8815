"""Concatenations in the torch.compile backend: those that share a buffer, and those that must not."""

import pytest
import torch
from compile_cases import Net, compare, conv, dense, detector, each_device, left, prepare

from convprim.torch.compile import backend

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@each_device
@pytest.mark.parametrize("training", [False, True])
def test_a_dense_block_copies_nothing(training, device):
    model, x = prepare(dense, device)
    with torch.set_grad_enabled(training):
        explanation = compare(model.train(training), x, x[:2, :, 1:], dynamic=True)
    assert "cat" not in left(explanation)


@each_device
@pytest.mark.parametrize(("make", "training"), [(dense, False), (dense, True), (detector, False)])
def test_inductor_keeps_the_order_of_writes_into_one_buffer(make, training, device):
    model, x = prepare(make, device)
    with torch.set_grad_enabled(training):
        compare(model.train(training), x, -x, backend=backend)


def growing(meddle):
    def run(m, x):
        a, b = m.a(x), m.b(x)
        inner = meddle(a, b)
        c = m.c(inner)
        return m.last(torch.cat([a, b, c], 1))

    return Net(run, a=conv(), b=conv(), c=conv(16, 8), last=conv(24, 8))


def change_piece(a, b):
    inner = torch.cat([a, b], 1)
    a.mul_(2)
    return inner


def change_view_of_piece(a, b):
    view = b[:, 1]
    inner = torch.cat([a, b], 1)
    view.zero_()
    return inner


def without_gradients(a, b):
    with torch.no_grad():
        return torch.cat([a, b], 1)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "meddle",
    [
        change_piece,
        change_view_of_piece,
        without_gradients,
        lambda a, b: torch.cat([a, b], 1).relu_(),
        lambda a, b: torch.cat([b, a], 1),
    ],
)
def test_a_concatenation_stands_for_its_pieces_only_while_they_agree(meddle, training):
    model, x = prepare(lambda: growing(meddle))
    with torch.set_grad_enabled(training):
        compare(model, x)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2), (2, 0, 1, 2)])
def test_parts_of_a_split_in_any_order(order):
    def run(m, x):
        parts = m.first(x).split(8, 1)
        return m.last(torch.cat([*(parts[i] for i in order), m.second(parts[1])], 1))

    model, x = prepare(lambda: Net(run, first=conv(8, 24), second=conv(), last=conv(8 * len(order) + 8, 8)))
    with torch.no_grad():
        compare(model, x)
