"""The baseline of the neural benchmarks: embed a directory with transformers and nothing else.

python plain_transformers.py MODEL DIRECTORY OUTPUT.npy [float16]
"""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, AutoModel

GPU_BATCH_SIZE = 128
CPU_BATCH_SIZE = 8


def load_batch(processor, paths):
    images = [Image.open(path).convert("RGB") for path in paths]
    return processor(images, return_tensors="pt")["pixel_values"]


def embed_directory(model_name, directory, output_file, dtype="float32"):
    has_gpu = torch.cuda.is_available()
    model = AutoModel.from_pretrained(model_name, dtype=dtype).to("cuda" if has_gpu else "cpu")
    loader = DataLoader(
        sorted(Path(directory).rglob("*.jpg")),
        GPU_BATCH_SIZE if has_gpu else CPU_BATCH_SIZE,
        num_workers=len(os.sched_getaffinity(0)) * has_gpu,
        collate_fn=partial(load_batch, AutoImageProcessor.from_pretrained(model_name)),
        pin_memory=has_gpu,
        multiprocessing_context="fork" if has_gpu else None,
    )
    with torch.inference_mode():
        outputs = [
            model.get_image_features(pixels.to(model.device, non_blocking=True)).pooler_output
            for pixels in loader
        ]
    np.save(output_file, torch.nn.functional.normalize(torch.cat(outputs).float()).cpu())


if __name__ == "__main__":
    embed_directory(*sys.argv[1:])
