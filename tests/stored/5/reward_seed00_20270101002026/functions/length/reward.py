def length(reply):
    return len(set(reply))
