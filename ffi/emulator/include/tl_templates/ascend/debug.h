// TileLang includes its device printing helpers in every kernel. jaxnorm's kernels use none.
#pragma once
