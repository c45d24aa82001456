#include "training/data/dataset.h"
