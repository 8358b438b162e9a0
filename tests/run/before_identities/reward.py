def odd(completion_ids):
    return [ids[0] % 2 for ids in completion_ids]
