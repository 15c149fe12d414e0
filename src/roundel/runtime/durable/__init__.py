"""Runs that are queued for workers, and finished whatever becomes of those workers.

The thread holds a run's request and checkpoints. DBOS holds only a job that says "this run must come to its end".
"""
