"""The PyTorch libraries, each built once and told the class.

Each runs as its docs show, and with the model tuned for speed.
"""

import functools

import numpy as np
import timm
import torch
import torchvision
from torch.nn import functional

from benchmarks.compare.rows import RESNET
from benchmarks.compare.sides import min_max

TORCHVISION_NAMES = {"MobileNetV2": "mobilenet_v2", "EfficientNetB0": "efficientnet_b0"}


def set_up(case, tuned):
    """Returns the model, the layer, the input, the class, and the right map.

    The map is at the layer's resolution.
    """
    batch = torch.from_numpy(case["sample"])[None].permute(0, 3, 1, 2)
    if case["name"] == RESNET:
        model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
        layer, target, coarse = model.layer4[-1], case["target"], case["coarse"]
    else:
        batch = (batch - batch.mean()) / batch.std()
        model = _live(TORCHVISION_NAMES[case["name"]], batch)
        layer = model.features[-1]
        target, coarse = _class_activation_map(model, batch)
    if tuned:
        # With only the layer's last weight left trainable, nothing below it is recorded or
        # differentiated.
        model.requires_grad_(False).to(memory_format=torch.channels_last)
        list(layer.parameters())[-1].requires_grad_(True)
    return (
        model,
        layer,
        batch if tuned else batch.contiguous(),
        target,
        torch.from_numpy(np.float32(coarse)),
    )


def _live(name, batch):
    """torchvision's own network, with its normalisations fitted to the photo.

    That keeps its activations from vanishing.
    """
    torch.manual_seed(0)
    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.train()(torch.cat([batch, batch.flip(1), batch.flip(2), batch.flip(3)]))
    return model.eval()


@torch.no_grad()
def _class_activation_map(model, batch):
    """Grad-CAM with no gradient.

    Under pooling and one linear layer, its channel weights are that layer's.
    """
    target = int(model(batch).argmax())
    return target, torch.einsum(
        "c,chw->hw", model.classifier[-1].weight[target], model.features(batch)[0]
    ).relu()


def _enlarged(coarse, batch):
    return functional.interpolate(coarse[None, None], batch.shape[2:], mode="bilinear")[
        0, 0
    ].numpy()


def captum(case, tuned=False):
    from captum.attr import LayerGradCam

    model, layer, batch, target, coarse = set_up(case, tuned)
    explainer = LayerGradCam(model, layer)

    def explain():
        heat = explainer.attribute(batch, target, relu_attributions=True).detach()[0, 0]
        return _enlarged(heat / heat.max(), batch)

    return explain, _enlarged(coarse / coarse.max(), batch)


def torchcam(case, tuned=False):
    from torchcam.methods import GradCAM

    model, layer, batch, target, coarse = set_up(case, tuned)
    explainer = GradCAM(model, layer)
    expected = _enlarged(torch.from_numpy(min_max(coarse.numpy())), batch)
    return lambda: _enlarged(explainer(target, model(batch))[0][0], batch), expected


def pytorch_grad_cam(case, tuned=False):
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    model, layer, batch, target, coarse = set_up(case, tuned)
    explainer, targets = GradCAM(model, [layer]), [ClassifierOutputTarget(target)]
    return lambda: explainer(batch, targets)[0], min_max(_enlarged(coarse, batch))


SIDES = {"Captum": captum, "TorchCAM": torchcam, "pytorch-grad-cam": pytorch_grad_cam}
SIDES |= {f"tuned {name}": functools.partial(side, tuned=True) for name, side in SIDES.items()}
