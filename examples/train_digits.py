"""Trains the demo model, and writes it with its samples beside this file.

    pip install torch scikit-learn onnx && python examples/train_digits.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository, CC BY 4.0): 1,797 pictures of 8 × 8 pixels from 0 to 16.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
MEAN, STD = 5.0, 6.0
TEST, CALIBRATION, EPOCHS = 360, 96, 15


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    pixels, labels = digits.images[order, None].astype(np.uint8), digits.target[order]
    x, y = (torch.tensor(pixels[TEST:]) - MEAN) / STD, torch.tensor(labels[TEST:])

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    net = nn.Sequential(block(1, 32), block(32, 64), block(64, 64), block(64, 64, stride=2), *head)
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimizer.step()
        schedule.step()

    torch.onnx.export(
        net.eval(),
        (x[:1],),
        HERE / "digits.onnx",
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    np.save(HERE / "digits_calib.npy", pixels[TEST : TEST + CALIBRATION])
    np.save(HERE / "digits_test.npy", pixels[:TEST])
    np.savetxt(HERE / "digits_test_labels.txt", labels[:TEST], fmt="%d")


if __name__ == "__main__":
    main()
