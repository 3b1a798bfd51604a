// Package deploy tests the Helm chart and the systemd unit. Its tests run only with -deploy.
package deploy
