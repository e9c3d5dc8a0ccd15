"""The rival in `gpu_replay`: the same ResNet and weights in PyTorch, and Grad-CAM by a hook."""

import itertools

import torch
from torch import nn


def convolution(weights, name, stride=1):
    """With its batch normalisation."""
    kernel = torch.from_numpy(weights[f"{name}_conv/kernel"]).permute(3, 2, 0, 1)
    filters, channels, size, _ = kernel.shape
    conv, norm = (
        nn.Conv2d(channels, filters, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(filters),
    )
    conv.weight.data.copy_(kernel)
    parts = {"gamma": norm.weight, "beta": norm.bias, "moving_mean": norm.running_mean}
    for key, tensor in (parts | {"moving_variance": norm.running_var}).items():
        tensor.data.copy_(torch.from_numpy(weights[f"{name}_bn/{key}"]))
    return nn.Sequential(conv, norm)


class Block(nn.Module):
    def __init__(self, weights, name, stride):
        super().__init__()
        strides = (1, stride, 1) if f"{name}_3_conv/kernel" in weights else (stride, 1)
        steps = [
            (convolution(weights, f"{name}_{at}", one), nn.ReLU(True))
            for at, one in enumerate(strides, 1)
        ]
        self.branch = nn.Sequential(*itertools.chain(*steps))[:-1]
        projects = f"{name}_0_conv/kernel" in weights
        self.shortcut = convolution(weights, f"{name}_0", stride) if projects else nn.Identity()

    def forward(self, features):
        return self.branch(features).add_(self.shortcut(features)).relu_()


class HookedGradCam:
    """Grad-CAM by a hook, as fast as a hook can be.

    Autograd records nothing before the layer, and no weight gets a gradient.
    """

    def __init__(self, weights, device):
        blocks = [
            Block(weights, name, 2 if stack and not block else 1)
            for stack, block in itertools.product(range(4), range(6))
            if f"{(name := f'stack{stack}_block{block}')}_1_conv/kernel" in weights
        ]
        kernel, bias = (
            torch.from_numpy(weights[f"predictions/{key}"]) for key in ("kernel", "bias")
        )
        dense = nn.Linear(*kernel.shape)
        dense.load_state_dict({"weight": kernel.T, "bias": bias})
        stem = [convolution(weights, "conv1", 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        self._network = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense)
        self._network.to(device).eval().requires_grad_(False)
        self._device = device
        blocks[-1].register_forward_hook(self._keep)

    def _keep(self, module, inputs, activations):
        self._activations = activations.requires_grad_()

    def __call__(self, images):
        """From (batch, channel, height, width) to the maps and the outputs, all on the host."""
        logits = self._network(torch.from_numpy(images).to(self._device))
        (gradients,) = torch.autograd.grad(logits.max(dim=1).values.sum(), self._activations)
        with torch.no_grad():
            maps = (gradients.mean((2, 3), keepdim=True) * self._activations).sum(1).relu_()
            maps /= maps.amax((1, 2), keepdim=True)
        return maps.cpu().numpy(), logits.detach().cpu().numpy()
