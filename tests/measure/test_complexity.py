import pytest
import timm
import torch
import torchvision

from trtkit.measure.complexity import count


def test_resnet50():
    counted = count(timm.create_model("resnet50"), torch.zeros(1, 3, 224, 224))
    assert counted.macs == 4_089_184_256
    assert counted.params == 25_557_032
    assert counted.flops == 2 * counted.modules["macs"].sum()


@pytest.mark.parametrize(
    "make", [lambda: timm.create_model("vit_base_patch16_224"), torchvision.models.vit_b_16]
)
def test_attention_is_counted(make):
    assert round(count(make(), torch.zeros(1, 3, 224, 224)).macs / 1e9, 2) == 17.56


def test_recurrent_layers_are_counted():
    assert count(torch.nn.LSTM(8, 16), torch.zeros(5, 1, 8)).macs == 5 * 4 * 16 * (8 + 16)
