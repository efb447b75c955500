"""Limits for flows that ask or have a key. Other calls pass whatever their size."""

MIB = 1 << 20

STATE_BYTES = MIB
JOURNAL_BYTES = 16 * MIB  # of a checkpoint with its segments
REPLY_BYTES = MIB  # of a kept reply, and of the questions of one leg
ANSWER_BYTES = 4 * MIB
TOKEN_CHARACTERS = 9 * MIB  # the three above, encrypted and in base64
NESTING = 128
KEY_CHARACTERS = 255
LABEL_CHARACTERS = 200
NOTE_CHARACTERS = 1000

TRIES = 3  # how often one question is asked
ROUNDS = 10  # how many questions a call may send on an older session
