// What every generated kernel includes.
#pragma once
#include "folds.h"
#include "functions.h"
#include "loops.h"

using fw::i64;
