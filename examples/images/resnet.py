"""ResNet-50 in plain PyTorch. Its parameters have timm's names, so that timm's weights load without timm."""

import os

from torch import nn

HUB_MODEL = "timm/resnet50.a1_in1k"


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = convolution(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if inputs != 4 * width:
            self.downsample.extend([convolution(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)])

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def stage(inputs, width, blocks, stride):
    first = Bottleneck(inputs, width, stride)
    return nn.Sequential(first, *(Bottleneck(4 * width, width, 1) for _ in range(blocks - 1)))


class ResNet50(nn.Module):
    """From normalised RGB pixels, [N, 3, 224, 224], to logits, [N, 1000]."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        self.layer1 = stage(64, 64, blocks=3, stride=1)
        self.layer2 = stage(256, 128, blocks=4, stride=2)
        self.layer3 = stage(512, 256, blocks=6, stride=2)
        self.layer4 = stage(1024, 512, blocks=3, stride=2)
        self.fc = nn.Linear(2048, 1000)

    def forward(self, pixels):
        x = self.maxpool(self.bn1(self.conv1(pixels)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def fetch(hub_model, filename):
    # The library reads these when it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(hub_model, filename)
    except Exception as error:  # What it raises depends on the HTTP library of its version.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConnectionError(f"cannot fetch {filename} of {hub_model} from Hugging Face: {reason}") from None


def resnet50(pretrained: bool) -> nn.Module:
    """In eval mode. Without `pretrained`, the weights are random and nothing is fetched."""
    model = ResNet50()
    if pretrained:
        from safetensors.torch import load_file

        model.load_state_dict(load_file(fetch(HUB_MODEL, "model.safetensors")))
    else:
        # These keep the activations near 1 through all 50 layers, so that the logits depend on the input.
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, Bottleneck):
                nn.init.constant_(module.bn3.weight, 0.1)
    return model.eval().requires_grad_(False)
