import threading

from inferfleet.scheduler.repository.reading import Repositories
from inferfleet.schemas.config.ensemble import link_ensembles


def read_repository(root, default_timeout):
    """As a scheduler reads it. A model that cannot be served is returned too, with its error."""
    repositories = Repositories([str(root)], None, "", default_timeout, follows_files=False)
    return link_ensembles(list(repositories.read_all(threading.Event()).values()))
