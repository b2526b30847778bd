def train(settings, run):
    run.log(loss=early() + 1)


def early():
    return 1