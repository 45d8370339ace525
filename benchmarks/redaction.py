"""Count the words that OCR reads after redaction, and the lesion pixels that redaction changes.

    python benchmarks/redaction.py LABELS.json --images 40 [--print-name]

OCR requires the program ``tesseract``, which is independent of mmpolyp's text detection.
"""

import argparse
import os
import random
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmpolyp import find_picture
from mmpolyp.data.fov.redaction import Redactor
from mmpolyp.data.io.images import read_image
from mmpolyp.structures.coco import get_coco_image_path, load_coco

MIN_CONFIDENCE = 70  # of 100; below it, tesseract reports words in specular highlights
WORD_PATTERN = re.compile(r'[A-Za-z]{3}|\d{3}|\d\d[:/]\d\d')
IDENTIFIERS = ('DOE JANE', 'Maria Rossi', 'Wang Wei', 'ID 4471903', 'SMITH, John', '1957-03-02')
COLOURS = ((255, 255, 255), (255, 255, 255), (0, 255, 255), (0, 255, 0), (0, 0, 0))
FONTS = ('DejaVuSans.ttf', 'DejaVuSans-Bold.ttf', 'DejaVuSansMono.ttf', 'DejaVuSerif.ttf')


def draw_identifier(image, rng):
    """Return a copy of ``image`` with one of ``IDENTIFIERS`` drawn in its field of view."""
    x1, y1, x2, y2 = find_picture(image).box
    font_size = rng.choice((12, 16, 20, 28))
    font_path = Path(matplotlib.get_data_path(), 'fonts/ttf', rng.choice(FONTS))
    position = x1 + rng.uniform(0.1, 0.4) * (x2 - x1), y1 + rng.uniform(0.2, 0.8) * (y2 - y1)
    canvas = Image.fromarray(image)
    text, colour = rng.choice(IDENTIFIERS), rng.choice(COLOURS)
    ImageDraw.Draw(canvas).text(position, text, colour, ImageFont.truetype(font_path, font_size))
    return np.array(canvas)


def run_ocr(images):
    """Return the words in each image, after upscaling it and making the text dark on light."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [f'{directory}/{index}.pgm' for index in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            green = cv2.resize(image[..., 1], None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
            top_hat = cv2.morphologyEx(green, cv2.MORPH_TOPHAT, np.ones((15, 15), np.uint8))
            cv2.imwrite(path, 255 - top_hat)
        Path(directory, 'list').write_text('\n'.join(paths))
        command = ['tesseract', f'{directory}/list', '-', '--psm', '11']
        command += ['-c', 'tessedit_do_invert=0', 'tsv']
        environment = os.environ | {'OMP_THREAD_LIMIT': '1'}
        result = subprocess.run(
            command, capture_output=True, text=True, check=True, env=environment
        )
    words_by_image = [[] for _ in images]
    for row in (line.split('\t') for line in result.stdout.splitlines()[1:]):
        page_number, confidence, text = int(row[1]), float(row[10]), row[11]
        if confidence >= MIN_CONFIDENCE and WORD_PATTERN.search(text):
            words_by_image[page_number - 1].append(text)
    return words_by_image


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('labels', metavar='LABELS', help='COCO file of still images with boxes')
    parser.add_argument(
        '--images',
        type=int,
        default=100,
        metavar='N',
        help='number of images to run OCR on; pixels are counted in all (default: %(default)s)',
    )
    parser.add_argument(
        '--print-name',
        action='store_true',
        help='first draw a fictitious name, ID or date on each image',
    )
    args = parser.parse_args()
    coco, rng = load_coco(args.labels), random.Random(0)
    gt_boxes = defaultdict(list)
    for annotation in coco['annotations']:
        gt_boxes[annotation['image_id']].append(np.round(annotation['bbox']).astype(int))
    images_by_stage, changed_areas, lesion_areas = defaultdict(list), [], []
    for index, entry in enumerate(rng.sample(coco['images'], len(coco['images']))):
        full_frame = read_image(get_coco_image_path(args.labels, entry))
        if args.print_name:
            full_frame = draw_identifier(full_frame, rng)
        fov = find_picture(full_frame)
        cropped, redacted = fov.crop(full_frame), Redactor()(full_frame).image
        if index < args.images:
            images_by_stage['source'].append(full_frame)
            images_by_stage['cropped'].append(cropped)
            images_by_stage['redacted'].append(redacted)
        lesion_mask = np.zeros(full_frame.shape[:2], bool)
        for x, y, width, height in gt_boxes[entry['id']]:
            lesion_mask[y : y + height, x : x + width] = True
        x1, y1, x2, y2 = fov.box
        changed_areas.append((lesion_mask[y1:y2, x1:x2] & (cropped != redacted).any(2)).sum())
        lesion_areas.append(lesion_mask.sum())
    fractions = np.array(changed_areas) / np.maximum(lesion_areas, 1)
    print(
        f'{len(fractions)} images: redaction changed {sum(changed_areas) / sum(lesion_areas):.2%} '
        f'of the pixels in boxes; over 10% in {(fractions > 0.1).sum()} images, '
        f'max {fractions.max():.0%}'
    )
    for stage, images in images_by_stage.items():
        words_by_image = run_ocr(images)
        word_counts = Counter(word for words in words_by_image for word in words)
        print(
            f'{stage}: {word_counts.total()} words in {sum(map(bool, words_by_image))} of '
            f'{len(images)} images; most frequent: '
            f'{", ".join(word for word, _ in word_counts.most_common(8))}'
        )


if __name__ == '__main__':
    main()
