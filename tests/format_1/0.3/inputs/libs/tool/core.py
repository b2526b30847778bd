value = int(open(__file__[:-2] + 'txt').read())
