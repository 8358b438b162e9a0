def remainder(completion_ids):
    return [sum(ids) % 7 / 7 for ids in completion_ids]
