package snapshotstream

import (
	"context"
	"io"
	"net"
	"runtime"
	"testing"
)

// BenchmarkTwoGiBCutAtNinetyPercent reports the heap of both sides together,
// and how much of the snapshot was sent twice.
func BenchmarkTwoGiBCutAtNinetyPercent(b *testing.B) {
	const total = 2<<30 - 1 // fits an int on every platform
	block := noise(1 << 20)
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	runtime.GC()
	base, peak := heap(), 0.0
	b.SetBytes(total)
	var progress Progress
	for b.Loop() {
		config := Config{BytesPerSecond: -1}
		r := &rig{
			sender: NewSender(config), receiver: NewReceiver(config),
			peer: func(int) string { return "a" },
			handler: func(_ []byte, from io.Reader) error {
				_, err := io.CopyN(io.Discard, from, total)
				return err
			},
			tamper: func(n int, near, far net.Conn) (net.Conn, net.Conn) {
				if n == 0 {
					near = &limited{near, total / 10 * 9}
				}
				return near, far
			},
		}
		w, err := r.sender.Open(context.Background(), r.dial, nil)
		for left := total; left > 0 && err == nil; left -= len(block) {
			_, err = w.Write(block[:min(left, len(block))])
			peak = max(peak, heap())
		}
		if err == nil {
			err = w.Close()
		}
		if err != nil {
			b.Fatal(err)
		}
		progress = w.Progress()
		r.receiver.Close()
	}
	b.ReportMetric((peak-base)/(1<<20), "heap-MiB")
	b.ReportMetric(100*float64(progress.SentBytes-total)/total, "%resent")
	b.ReportMetric(float64(progress.Resumes), "resumes")
}

// A limited connection breaks after so many bytes. Unlike a faulty one, it allocates nothing.
type limited struct {
	net.Conn
	left int
}

func (l *limited) Write(p []byte) (int, error) {
	if l.left -= len(p); l.left < 0 {
		l.Close()
	}
	return l.Conn.Write(p)
}
