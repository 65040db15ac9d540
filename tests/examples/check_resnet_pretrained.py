"""The restored ResNet-18 against timm's. It downloads the model, so `nox -s resnet` runs it."""

import numpy as np
import timm
import torch
from sklearn.datasets import load_sample_images

import statevar as sv
from examples import finetune


def test_the_logits_match_pytorch():
    photos = np.stack(load_sample_images().images)[:, 100:324, 200:424] / np.float32(255)
    images = (photos - finetune.MEAN) / finetune.DEVIATION
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with torch.no_grad():
        expected = reference(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()
    logits = sv.jit(finetune.pretrained(finetune.download()))(images)
    print(f"largest difference: {abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
