package transporttest_test

import "testing"

func TestMemory(t *testing.T) { checkMemory(t) }
