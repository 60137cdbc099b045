/* What each type searches. Trials were picked greedily, each the one that lowered the error of real weights
 * most beside those before it. The first is plain rounding, so weights that are on a type's grid stay there. */

/* These instead cover both signs evenly, and the second keeps ternary weights as they are. */
static const Trial TWO_BIT_TRIALS[] = {
    {2.0f, 0}, {1.0f, 0}, {2.5f, 0}, {-2.2f, 0}, {3.1f, 0}, {-2.8f, 0},
    {1.7f, 0}, {-1.7f, 0}, {4.0f, 0}, {2.25f, 0}, {-3.7f, 0}, {5.5f, 0},
};

static const Trial THREE_BIT_TRIALS[] = {{-4.0f, 0}, {-4.6f, 0}, {-3.2f, 0}, {-3.7f, 0}, {-5.4f, 0}, {4.2f, 0}, {-2.9f, 0}, {-4.3f, 0}, {-4.9f, 0}, {-3.4f, 0}};

static const Trial FOUR_BIT_TRIALS[] = {
    {-8.0f, 0}, {-8.6f, 0}, {-7.1f, 0}, {-9.2f, 0}, {-8.3f, 0}, {-7.7f, 0},
    {-10.2f, 0}, {-6.3f, 0}, {-8.9f, 0}, {-7.3f, 0}, {8.6f, 0}, {-9.6f, 0},
};

static const Trial FIVE_BIT_TRIALS[] = {
    {-16.0f, 0}, {-15.1f, 0}, {-16.5f, 0}, {-14.1f, 0}, {-15.7f, 0}, {-17.1f, 0},
    {-13.1f, 0}, {-14.8f, 0}, {-16.2f, 0}, {-18.2f, 0}, {-13.8f, 0}, {-12.0f, 0},
};

static const Trial SIX_BIT_TRIALS[] = {
    {-32.0f, 0}, {-31.0f, 0}, {-30.0f, 0}, {-29.0f, 0}, {-28.0f, 0}, {-27.0f, 0},
    {-32.4f, 0}, {-26.0f, 0}, {-25.0f, 0}, {-31.7f, 0}, {-24.0f, 0}, {-33.1f, 0},
};

static const Trial IQ4_TRIALS[] = {
    {-127, 0}, {-136, 0}, {114, 0}, {-120, 0}, {-108, 0}, {122, 0}, {-144, 0},
    {-132, 0}, {108, 0}, {-104, 0}, {138, 0}, {-156, 0}, {92, 0}, {128, 0},
};

static const Trial TWO_BIT_RANGES[] = {
    {0.0f, 3.0f}, {-0.45f, 3.6f}, {-0.6f, 3.15f}, {0.0f, 3.6f}, {-0.75f, 3.0f}, {-0.45f, 3.3f},
    {-0.15f, 3.45f}, {0.0f, 4.05f}, {-0.15f, 2.7f}, {-1.05f, 3.0f}, {0.3f, 3.15f}, {-1.05f, 3.45f},
};

static const Trial FOUR_BIT_RANGES[] = {
    {0.0f, 15.0f}, {-0.45f, 14.85f}, {0.15f, 15.45f}, {0.9f, 15.15f}, {-0.3f, 15.3f}, {0.0f, 15.3f},
    {-0.3f, 15.0f}, {0.75f, 15.0f}, {0.15f, 14.25f}, {0.15f, 15.75f}, {0.9f, 14.1f}, {-0.9f, 15.15f},
    {-0.45f, 16.05f}, {-0.75f, 15.6f}, {-1.2f, 15.0f}, {0.15f, 16.2f}, {1.2f, 14.25f}, {0.3f, 15.0f},
};

static const Trial FIVE_BIT_RANGES[] = {
    {0.0f, 31.0f}, {0.8f, 31.2f}, {-0.4f, 30.8f}, {0.2f, 31.2f}, {0.0f, 29.0f}, {0.2f, 30.2f},
    {0.8f, 30.8f}, {1.8f, 30.2f}, {-0.2f, 31.0f}, {0.0f, 31.6f}, {-0.2f, 31.4f}, {1.2f, 30.2f},
    {2.0f, 29.0f}, {0.8f, 29.8f}, {-1.0f, 31.2f}, {0.2f, 29.8f}, {1.8f, 29.8f}, {-0.6f, 31.4f},
};

static const Search Q2_K_SEARCH = {{AFFINE, 16, 0, 3}, TWO_BIT_RANGES, 5, 10, 0, 15, 0.8f, 0.5f};
static const Search Q3_K_SEARCH = {{SYMMETRIC, 16, -4, 3}, THREE_BIT_TRIALS, 4, 10, -32, 31, 0.8f, 0.5f};
static const Search Q4_K_SEARCH = {{AFFINE, 32, 0, 15}, FOUR_BIT_RANGES, 10, 18, 0, 63, 0.8f, 0.5f};
static const Search Q5_K_SEARCH = {{AFFINE, 32, 0, 31}, FIVE_BIT_RANGES, 10, 18, 0, 63, 0.8f, 0.5f};
static const Search Q6_K_SEARCH = {{SYMMETRIC, 16, -32, 31}, SIX_BIT_TRIALS, 8, 12, -128, 127, 0.8f, 0.5f};
static const Search IQ4_XS_SEARCH = {{TABLED, 32, 0, 0}, IQ4_TRIALS, 7, 12, -32, 31, 0.8f, 0.5f};

static const Search Q2_0_SEARCH = {{SYMMETRIC, 32, -1, 2}, TWO_BIT_TRIALS, 9, 12, 0, 0, 0.8f, 0.5f};
static const Search Q4_0_SEARCH = {{SYMMETRIC, 32, -8, 7}, FOUR_BIT_TRIALS, 6, 12, 0, 0, 0.8f, 0.5f};
static const Search Q5_0_SEARCH = {{SYMMETRIC, 32, -16, 15}, FIVE_BIT_TRIALS, 5, 12, 0, 0, 0.8f, 0.5f};
static const Search Q4_1_SEARCH = {{AFFINE, 32, 0, 15}, FOUR_BIT_RANGES, 6, 18, 0, 0, 0.8f, 0.5f};
static const Search Q5_1_SEARCH = {{AFFINE, 32, 0, 31}, FIVE_BIT_RANGES, 6, 18, 0, 0, 0.8f, 0.5f};
static const Search IQ4_NL_SEARCH = {{TABLED, 32, 0, 0}, IQ4_TRIALS, 7, 14, 0, 0, 0.8f, 0.5f};
