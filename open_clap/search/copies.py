"""Find the same recording after lossy coding, resampling or trimming, or inside a longer one.

No model is used: an embedding says what is heard, and two dogs sound alike. What tells one
recording from all others is the grain of its spectrogram, which is whether each cell lies above or
below its neighbours (Haitsma and Kalker, 2002). The spectrum around each peak is hashed. Hashes
that two recordings share propose an alignment, and their grain there confirms it.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from open_clap.audio.recording import Recording

# ---- A recording's fingerprint.

# Codecs and telephones keep what lies below 3.6 kHz.
RATE, WINDOW, HOP, BINS = 8000, 512, 64, slice(4, 230)
PIECE_FRAMES, MARGIN_FRAMES = 4096, 16
# In noise, cells that are this many frames or bins apart are nearly independent.
FRAMES_APART, BINS_APART, GRAIN_BYTES = 4, 2, 14
# A codec may change a cell that is this far below the loudest nearby, or whose grain is this faint.
MASKED_DB, MASKING_FRAMES, FAINT_DB, SILENT_DB = 50, 13, 3, -70
# The loudest peaks of each block of frames are kept, and more of them if the sound is short.
PEAK_CELLS, BLOCK_FRAMES, PEAKS_IN_A_BLOCK, LEAST_PEAKS = 7, 32, 12, 256
# Each bit of a hash compares a cell, so many frames and bins from the peak, with one above it.
HASHED = np.array([*product((-1, 2), (*range(-20, -4, 3), *range(2, 18, 3)))])
HASHED_STEP, DOUBTFUL_BITS = 3, 5
PEAK = np.dtype([("hash", "<u4"), ("frame", "<i4"), ("doubtful", "u1", DOUBTFUL_BITS)])
ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class Fingerprint(NamedTuple):
    digest: bytes
    """Of the samples. It finds exact copies of what has no grain, such as silence."""
    peaks: np.ndarray
    """(peaks,) of `PEAK`. The doubtful bits of a hash are those that a copy may well flip."""
    grain: np.ndarray
    """(frames, 2, bytes), in packed bits: each cell's sign, and whether that is reliable."""
    num_reliable: int


def fingerprint(recording: Recording) -> Fingerprint:
    """Describe a recording of any length, whose samples are at `RATE`."""
    firsts, margin = range(0, recording.length // HOP + 1, PIECE_FRAMES), MARGIN_FRAMES * HOP
    bounds = [(first * HOP - margin, (first + PIECE_FRAMES) * HOP + margin) for first in firsts]
    spans = recording.spans((max(start, 0), stop) for start, stop in bounds)
    digest, peaks, grains = hashlib.sha256(), [], []
    for first, (start, stop), span in zip(firsts, bounds, spans, strict=True):
        digest.update(span.contiguous().numpy().data)
        padding = max(-start, 0), min(max(stop - recording.length, 0), margin)
        db, heard = _spectrogram(F.pad(span, padding))
        own = slice(MARGIN_FRAMES, min(len(db) - MARGIN_FRAMES, MARGIN_FRAMES + PIECE_FRAMES))
        peaks.append(_peaks(db, heard, own))
        peaks[-1]["frame"] += first
        grains.append(_grain(db, heard)[own])
    grain = np.concatenate(grains)
    return Fingerprint(digest.digest(), np.concatenate(peaks), grain, _count(grain[:, 1]))


def _spectrogram(samples: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return decibels (frames, bins), and which of the cells are loud enough to be heard."""
    from scipy.ndimage import maximum_filter1d

    window = torch.hann_window(WINDOW)
    spectra = torch.stft(samples, WINDOW, HOP, window=window, return_complex=True).T[:, BINS]
    db = (10 * (spectra.real.square() + spectra.imag.square() + 1e-12).log10()).numpy()
    floor = np.maximum(maximum_filter1d(db.max(1), MASKING_FRAMES) - MASKED_DB, SILENT_DB)
    return db, db > floor[:, None]


def _grain(db: np.ndarray, heard: np.ndarray) -> np.ndarray:
    # A steady tone, a flat click and a change of level all cancel out.
    slopes = db[:, BINS_APART::BINS_APART] - db[:, :-BINS_APART:BINS_APART]
    grain, heard = slopes - np.roll(slopes, FRAMES_APART, 0), heard[:, BINS_APART::BINS_APART]
    reliable = heard & np.roll(heard, FRAMES_APART, 0) & (abs(grain) > FAINT_DB)
    return np.packbits(np.stack([grain > 0, reliable], 1), axis=2)


def _peaks(db: np.ndarray, heard: np.ndarray, own: slice) -> np.ndarray:
    from scipy.ndimage import maximum_filter

    frames, bins = (heard & (db == maximum_filter(db, PEAK_CELLS)))[own].nonzero()
    # Both sorts are by block first, so `blocks` holds for the new order too.
    blocks = frames // BLOCK_FRAMES
    loudest = np.lexsort((-db[own][frames, bins], blocks))
    most = max(PEAKS_IN_A_BLOCK, LEAST_PEAKS // max(len(np.unique(blocks)), 1))
    kept = loudest[np.arange(len(blocks)) - blocks.searchsorted(blocks) < most]
    frames, bins, width = frames[kept], bins[kept], db.shape[1]

    rows, columns = own.start + frames[:, None] + HASHED[:, 0], bins[:, None] + HASHED[:, 1]
    slopes = db[rows, columns % width] - db[rows, (columns + HASHED_STEP) % width]
    peaks = np.empty(len(kept), PEAK)
    peaks["hash"] = (slopes > 0) @ (1 << np.arange(len(HASHED))) + (bins << len(HASHED))
    peaks["frame"], peaks["doubtful"] = frames, abs(slopes).argsort(1)[:, :DOUBTFUL_BITS]
    return peaks


def _count(bits: np.ndarray) -> int:
    return int(ONES[bits].sum())


# ---- Look a fingerprint up among many.

# These bound the work for each recording, however many others there are.
HOLDERS_ASKED, ALIGNMENTS_TRIED = 8, 4
# The cells that agree, less those that do not, reach almost this share in two recordings of one
# clock. A copy must exceed it, and by more if it has few cells.
ALIKE, SPREAD, UNRELATED = 0.47, 6.5, 0.15
# Of the shorter one's reliable cells. About half of it must be within the other.
LEAST_OVERLAP = 0.4
FLIPS = np.array([*product((0, 1), repeat=DOUBTFUL_BITS)], np.uint64)
# Each has four of its 32 bits set.
FILTER_MASKS = (1 << np.random.RandomState(0).rand(2**12, 32).argsort()[:, :4]).sum(1).astype("u4")


class Copy(NamedTuple):
    original: int
    offset: float
    """The seconds into the original at which the copy begins; negative if it begins earlier."""


def sort_hashes(peaks: Iterable[np.ndarray], count: int, starts: np.ndarray) -> np.ndarray:
    """Make the `keys` of `Originals` from each recording's peaks, of which there are `count`."""
    keys, end, bits = np.empty(count, np.uint64), 0, _frame_bits(starts)
    for some, start in zip(peaks, starts, strict=False):
        places, end = slice(end, end + len(some)), end + len(some)
        keys[places] = some["hash"].astype(np.uint64) << bits | (some["frame"] + start).astype("u8")
    keys.sort()
    return keys


def _frame_bits(starts: np.ndarray) -> np.uint64:
    return np.uint64(int(starts[-1]).bit_length())


@dataclass(frozen=True)
class Originals:
    """Recordings among which copies are looked up."""

    read: Callable[[int], Fingerprint]
    starts: np.ndarray
    """(recordings + 1,): each one's first frame, if all were played in turn, and their end."""
    keys: np.ndarray
    """Each peak's hash in the upper bits, and that frame in the lower; sorted."""

    def find(self, copy: Fingerprint, before: int) -> Copy | None:
        """Return the one of the first `before` recordings that has the most of this one, if any."""
        best, found = 0, None
        for original, near in self._alignments(copy, before):
            other = self.read(original)
            for shift in (near, near - 1, near + 1):
                cells, net = _compare(copy, other, shift)
                overlaps = cells >= LEAST_OVERLAP * min(copy.num_reliable, other.num_reliable)
                if overlaps and net > max(best, ALIKE * cells + SPREAD * cells**0.5):
                    best, found = net, Copy(original, shift * HOP / RATE)
                # A copy that is off by one frame still agrees more than this.
                if shift == near and net <= UNRELATED * cells:
                    break
        return found

    @cached_property
    def _filter(self) -> np.ndarray:
        """A Bloom filter, in which one read rules out nearly all hashes that none holds.

        It has a byte for each key, and so stays in the processor's cache longer than the keys do.
        """
        found, bits = np.zeros(len(self.keys) // 4 | 1, np.uint32), _frame_bits(self.starts)
        for keys in np.array_split(self.keys, len(self.keys) // 2**20 + 1):
            np.bitwise_or.at(found, *_filter_place(keys >> bits, len(found)))
        return found

    def _alignments(self, copy: Fingerprint, before: int) -> list[tuple[int, int]]:
        """List the originals and shifts in frames that the most hashes vote for."""
        peaks, bits, keys = copy.peaks, _frame_bits(self.starts), self.keys
        flips = (np.uint64(1) << peaks["doubtful"].astype(np.uint64)) @ FLIPS.T
        hashes = (peaks["hash"][:, None] ^ flips).ravel()
        word, mask = _filter_place(hashes, len(self._filter))
        passed = np.flatnonzero(self._filter[word] & mask == mask)
        # In order, the searches mostly read the same pages.
        order = passed[hashes[passed].argsort(kind="stable")]
        lowest, asking = hashes[order] << bits, peaks["frame"][order // len(FLIPS)]
        firsts = keys.searchsorted(lowest)
        # Few hashes have any holder, so only those are looked at further.
        limit, last = np.uint64(self.starts[before]), len(keys) - 1
        held = np.flatnonzero(keys[firsts.clip(max=last)] - lowest < limit)
        lowest, asking, firsts = lowest[held], asking[held], firsts[held]
        counts = keys.searchsorted(lowest + limit) - firsts
        asked, holders = (np.arange(HOLDERS_ASKED) < counts[:, None]).nonzero()
        frames = (keys[firsts[asked] + holders] - lowest[asked]).astype(np.int64)
        originals = self.starts.searchsorted(frames, "right") - 1
        # With a gap after each original, one number says which it is and how it is shifted.
        gap = len(copy.grain)
        places = frames - asking[asked] + gap * originals
        _, examples, votes = np.unique(places, return_index=True, return_counts=True)
        best = examples[np.argsort(-votes, kind="stable")[:ALIGNMENTS_TRIED]]
        shifts = frames[best] - self.starts[originals[best]] - asking[asked[best]]
        return [*zip(originals[best].tolist(), shifts.tolist(), strict=True)]


def _filter_place(hashes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each hash's word in a filter of `size` words, and the mask of its bits there."""
    mixed = (hashes * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(52)).view(np.int64)
    return hashes.view(np.int64) % size, FILTER_MASKS[mixed]


def _compare(copy: Fingerprint, original: Fingerprint, shift: int) -> tuple[int, int]:
    """Count the cells that are reliable in both, and those that agree less those that do not."""
    one, other = copy.grain[max(-shift, 0) :], original.grain[max(shift, 0) :]
    one, other = one[: len(other)], other[: len(one)]
    cells = _count(reliable := one[:, 1] & other[:, 1])
    return cells, cells - 2 * _count(reliable & (one[:, 0] ^ other[:, 0]))
