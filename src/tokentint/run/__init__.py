"""Turning chunks into shards: in this process, in worker processes, or on Ray.

setup               chooses the recipe and loads the tokenizer, which gives a `Job`
job                 the work on one chunk, the same wherever it runs
inputs              opens the source, and notes how to read it again
build               gives a build its key, gathers the shards in order, and publishes the store
building/           who does the work: hashers read the source first, and `making` hands chunks to workers
shards/             earlier runs' shards, a folder that Ray's nodes share, and a shard's remarks
executor            chooses where the chunks are worked on:
processes, worker     on this machine
cluster, local_ray    on Ray
capacity            how many workers the machine or its container has room for
head_start          savings at start-up that only the command may make
unread              the columns that a recipe leaves unused
"""
