"""Draws the demo's picture: a lighthouse and a boat at sunset."""

from __future__ import annotations

import math

from PIL import Image, ImageDraw, ImageFont, ImageOps

WIDTH, HEIGHT, HORIZON = 1536, 1024, 640  # drawn large, then scaled down for smooth edges


def _gradient(height: int, top: str, middle: str, bottom: str) -> Image.Image:
    return ImageOps.colorize(Image.linear_gradient("L").resize((WIDTH, height)), top, bottom, middle)


def draw(size: tuple[int, int]) -> Image.Image:
    picture = Image.new("RGB", (WIDTH, HEIGHT))
    picture.paste(_gradient(HORIZON, "#1d2b64", "#c8608a", "#ffc371"))
    pen = ImageDraw.Draw(picture)
    pen.circle((620, HORIZON - 50), 150, "#fff1b8")
    picture.paste(_gradient(HEIGHT - HORIZON, "#5f7fb0", "#23477a", "#0c2140"), (0, HORIZON))
    for row in range(11):
        reach, y = 150 - 10 * row + 25 * math.sin(2.2 * row), HORIZON + 16 + 30 * row
        pen.rounded_rectangle((620 - reach, y, 620 + reach, y + 11), 5, "#ffd98a")

    pen.polygon([(880, 1024), (980, 800), (1090, 735), (1400, 720), (1536, 780), (1536, 1024)], "#2b2633")
    for band in range(5):
        top, half = 330 + 84 * band, 52 + 8 * band
        corners = [(1240 - half, top), (1240 + half, top), (1248 + half, top + 84), (1232 - half, top + 84)]
        pen.polygon(corners, "#f6f1e9" if band % 2 else "#d1342f")
    pen.rounded_rectangle((1218, 680, 1262, 750), 20, "#2b2633")
    pen.rectangle((1200, 240, 1280, 315), "#ffe66b", "#2b2633", 9)
    pen.rectangle((1165, 310, 1315, 332), "#2b2633")
    pen.polygon([(1180, 244), (1240, 175), (1300, 244)], "#d1342f")

    pen.polygon([(130, 790), (400, 790), (355, 850), (175, 850)], "#6b3420")
    pen.polygon([(255, 500), (255, 775), (140, 775)], "#f6f1e9")
    pen.polygon([(272, 545), (385, 775), (272, 775)], "#ffd23f")
    pen.text((80, 70), "XPU Safe", "white", ImageFont.load_default(190))
    return picture.resize(size, Image.Resampling.LANCZOS)
