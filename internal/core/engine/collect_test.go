package engine_test

import "testing"

func TestAQuietLogGivesItsSpaceBack(t *testing.T) {
	cl := newCluster(t, 1)
	a := cl.hosts[0]
	cl.create(onDisk, 1, 1, a)
	var writes uint64
	for ; a.Usage().Log < a.config.LogBytes*3/4; writes++ {
		cl.result(a.startWrite(1, 4<<10))
	}
	// The current segment and a prepared one stay, each an eighth of LogBytes.
	cl.within(60*timeout, "the log to shrink", func() bool { return a.fs.Used() < a.config.LogBytes*3/8 })
	a.restart()
	cl.agree(1, writes, a)
}
