"""Models of the table that have no pretrained weights. Their caller seeds them."""

from itertools import pairwise

import torch
from torch import nn


class DoubleConv(nn.Sequential):
    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        for channels in (channels_in, channels_out):
            self.append(nn.Conv2d(channels, channels_out, 3, padding=1, bias=False))
            self.append(nn.BatchNorm2d(channels_out))
            self.append(nn.ReLU())


class Down(nn.Module):
    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(2)
        self.convs = DoubleConv(channels_in, channels_out)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.convs(self.pool(features))
        return result


class Up(nn.Module):
    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        self.enlarge = nn.ConvTranspose2d(channels_in, channels_out, 2, stride=2)
        self.convs = DoubleConv(2 * channels_out, channels_out)

    def forward(self, features: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.convs(torch.cat([skipped, self.enlarge(features)], dim=1))
        return result


class UNet(nn.Module):
    """Each level's features skip to the matching level on the way up, across every cut between."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256), classes: int = 2) -> None:
        super().__init__()
        self.stem = DoubleConv(3, widths[0])
        self.down = nn.ModuleList(Down(*pair) for pair in pairwise(widths))
        self.up = nn.ModuleList(Up(*pair) for pair in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], classes, 1)
        # With the default weights the deep levels would barely affect the output, and a wrong
        # cut among them would not show.
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stem(images)
        skipped = []
        for down in self.down:
            skipped.append(features)
            features = down(features)
        for up in self.up:
            features = up(features, skipped.pop())
        logits: torch.Tensor = self.head(features)
        return logits


def scripted_resnet50() -> nn.Module:
    from torchvision.models import resnet50  # noqa: PLC0415 (the U-Net does without it)

    scripted: nn.Module = torch.jit.script(resnet50().eval())
    return scripted
