from monitrain.trainer.roles.worker import Worker


class Synchronous(Worker):
    pass
