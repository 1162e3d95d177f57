"""What the Python drivers share. It runs on Python 3.8 and later.

Whatever run.py loads is paid for by every cold run, so those modules import only what start-up has loaded already.
"""
