package remote

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

func TestAHostThatNeverBeginsADumpIsCalledSilent(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	defer server.Close()
	addr := server.Listener.Addr().String()
	pool, err := NewPool([]string{addr}, "", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer pool.Close()
	dumps, err := OpenDumps(t.Context(), pool, addr, 50*time.Millisecond)
	if err == nil {
		defer dumps.Close()
		err = dumps.Next()
	}
	if err == nil || !strings.Contains(err.Error(), "sent nothing for 50ms; a shard may have no quorum") {
		t.Errorf("got %v", err)
	}
}
